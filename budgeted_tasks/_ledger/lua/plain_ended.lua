-- A plain task that may have a row has ended, and Celery has settled it.
-- args: tag, send, outcome, found (in the result backend, so it may be an earlier step's ending,
--       which the job must show; or even another send's, so the step must stay free to run).
local row = find(args.tag, args.send)
local is_live = row and row.kind == 'plain' and not row.outcome
if is_live and row.attempts and row.phase ~= 'orphaned' then  -- It had replaced a budgeted task.
  args.outcome.source = row.tag
  conclude(row, args.outcome)
  row.undelivered = nil
  retire(row)
elseif is_live and not (row.attempts or row.resumed) and row.try == 0 then
  -- It was sent in an outage, and its row would keep its job live.
  remove(row)
  if args.found and row.job and args.outcome.state ~= 'completed' then
    call('HSET', PREFIX .. 'c:' .. row.job, 'found ' .. row.tag, args.outcome.state)
    outlast(PREFIX .. 'c:' .. row.job, RETENTION)
  end
end
return reply({})
