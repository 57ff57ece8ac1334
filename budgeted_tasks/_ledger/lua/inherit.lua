-- Give the steps that wait on an ending its state. The first ending to reach a step has it.
-- args: source (names the ending), ending, steps (as in publish.lua), unsure (the ending's process
--       died, so a step that it recorded as sent may never have reached the broker),
--       known_only (leave a workflow alone that has no records), displaced (a stand-in's ending,
--       which leaves the steps that another send shares), since (that stand-in's).
-- Reply: taken (the ids that this ending has, now or from an earlier call), known.
local taken, known = {}, false
for _, step in ipairs(args.steps) do
  local rec = load(step.tag)
  known = known or rec ~= nil
  if not rec and args.known_only and not known then break end
  rec = rec or unsent(step)
  local stranded = args.unsure and rec.state == 'queued' and not rec.plain and not rec.attempts
  -- Another send waits for it too, has run it and been replaced, or has reopened it.
  local theirs = rec.shared or rec.gen > 0 or (rec.since or 0) > (args.since or 0)
  if not final(rec) and (rec.unsent or stranded) and not (args.displaced and theirs) then
    decide(rec, args.ending)
    release(rec)
    rec.source = args.source
    save(rec)
  end
  if rec.source == args.source then taken[#taken + 1] = rec.id end
end
return reply({taken = taken[1] and taken or nil, known = known})
