-- Take back a send that the broker did not accept.
-- args: tag, gen, before (the record as it was), origin, steps (tags).
-- Reply: undone (false if the message has reached a worker after all).
local rec = load(args.tag)
local undone = rec ~= nil and rec.gen == args.gen and rec.ran ~= args.gen and not final(rec)
if undone then
  if args.before then
    local old = cjson.decode(args.before)
    old.kept, old.body = rec.kept, rec.body
    save(old)
  else
    remove(rec)
  end
end
for _, tag in ipairs(args.steps or {}) do
  local step = load(tag)
  if step and step.unsent and step.state == 'running' then  -- A replacement that never left.
    step.unsent, step.gen, step.plain = nil, step.ran, nil
    save(step)
  elseif step and step.unsent and step.origin == args.origin and not final(step) then
    remove(step)
  end
end
return reply({undone = undone})
