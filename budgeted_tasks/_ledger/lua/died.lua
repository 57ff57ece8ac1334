-- A worker says that one of its pool processes is dead, or is about to be killed.
-- args: tag, send, try, attempt, worker, death ({outcome, redelivers}), delay (for the process to
--       die in), most (deaths before a start, after which the task is given up).
local row, death = find(args.tag, args.send, args.try), args.death
local attempt = row and row.attempt
if not row then
  return reply({})
elseif not attempt or attempt.id ~= args.attempt then
  if row.phase == 'ready' and row.killed ~= args.attempt then
    row.killed, row.deaths = args.attempt, (row.deaths or 0) + 1
    if row.deaths >= args.most then
      conclude(row, {state = 'unknown',
                     reason = 'Its process died ' .. row.deaths .. ' times without progress'})
    end
    save(row)
  end
  return reply({})
end

-- A reaper may have come first, and counted on the broker to deliver the message again.
local misjudged = row.phase == 'ready' and attempt.dead and row.try == row.ran and not death.redelivers
if (is_under_way(row) or misjudged) and not attempt.death then
  local cancel = death.outcome.forced and cancel_of(row)
  if cancel and cancel.at <= deadline_of(row) then
    death.outcome = cancelled_by(cancel)
    death.outcome.forced = true
  end
  attempt.dead, attempt.death = true, death
  move(row, 'orphaned')
  row.due = now + args.delay
  save(row)
elseif row.holder == args.worker and not attempt.dead then  -- It died as it settled its ending.
  attempt.dead = true
  abandon(row)
  save(row)
end
-- The workflow that replaces it may have been stopped, and given it an ending, while it ran on.
local state = row.outcome and row.outcome.state
if death.outcome.forced and (state == 'cancelled' or state == 'timed_out') and not row.outcome.forced then
  row.outcome.forced = true
  save(row)
end
return reply({})
