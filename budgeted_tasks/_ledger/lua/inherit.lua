-- Give the steps that wait on an ending its outcome. The first ending to reach a step has it.
-- args: source (the ending's tag), send, outcome, steps (their fields), unsure (the ending's
--       process died, so a step that it recorded as sent may never have reached the broker),
--       known_only (leave a workflow alone that has no rows), beside (by tag, the steps that
--       the source only answers for: they take its ending if they are stopped too), since
--       (the source's, if that is known), holds (the source has no row to keep a resume or a new
--       send waiting, so the steps are `settling` until the caller has stored their results),
--       unsent (the source is itself a step that waits).
-- Reply: taken (the ids that this ending has, now or from an earlier call); stale (those of them
--        that may still have an earlier send's result); known; beaten (another ending has the first
--        step, and so will have the rest); held (rows for the caller to let go of).

-- Whether the step before it has sent it, and it has yet to start. The last step of a workflow that
-- replaces a task has that task's row. A single task that does so was sent by the one it replaces.
local function is_on_its_way(row)
  if row.phase ~= 'ready' or not row.replaced then return row.phase == 'ready' and not row.started end
  return not row.replaced.started and row.parent_id ~= row.id
end

local taken, stale, held, known, beaten = {}, {}, {}, false, nil
for i, step in ipairs(args.steps) do
  local row, current = find(step.tag, args.send, 0), load(step.tag)
  known = known or row ~= nil
  if not row and args.known_only and not known then break end
  -- With an alias and no row, it is a plain task that has been sent, or its ending has been shed.
  if not row and not current and call('EXISTS', PREFIX .. 'a:' .. step.tag) == 0 then
    row = new_row(step, args.send ~= '' and args.send or '~0')
  elseif not row and current and not current.outcome and args.send ~= '' then
    -- The id is another send's. A member of this chord that arrives later must find the body ended.
    row = new_row(step, args.send)
    row.aside = true
  end
  local stranded = row and (args.unsure or row.stranded) and is_on_its_way(row)
  local goes_on = row and args.beside and args.beside[step.tag] and not refusal(row)
  -- An ending from before a resume is over.
  goes_on = goes_on or (row and row.resumed and args.since and args.since < row.resumed)
  if row and not goes_on and not row.outcome and (row.try == 0 or stranded) and row.phase ~= 'orphaned' then
    if row.aside and (not current or (current.phase == 'done' and current.reserved == row.send)) then
      take_id(row)  -- Its sender has yet to claim the id, which no other send needs.
    end
    local outcome = args.outcome
    conclude(row, {state = outcome.state, reason = outcome.reason, error = outcome.error,
                   raised = outcome.raised, by = outcome.by, culprit = outcome.culprit,
                   source = args.source})
    -- A step that was sent has its hooks to come, which free what was taken at its send.
    if args.holds and not stranded and not row.aside then row.due = now + LEASE end
    if stranded or row.due > now then save(row) else retire(row) end
  end
  if row and row.outcome and not (row.outcome.source or args.unsent) then stop_waiting(row) end
  if row and row.outcome and row.outcome.source == args.source and not row.aside then
    taken[#taken + 1], stale[#stale + 1] = row.id, row.follows and row.id
    held[#held + 1] = args.holds and row.phase == 'settling' and row.try == 0 and shown(row) or nil
  elseif i == 1 and row and row.outcome and row.outcome.source then
    beaten = row.outcome.source ~= args.source
  end
end
return reply({taken = unless_empty(taken), stale = unless_empty(stale), known = known, beaten = beaten,
              held = unless_empty(held)})
