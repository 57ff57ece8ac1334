-- A plain task that may have a row has ended, and Celery has settled it.
-- args: tag, send, outcome, found (in the result backend, so it may be an earlier step's ending).
local row = find(args.tag, args.send)
local is_live = row and row.kind == 'plain' and not row.outcome
if is_live and row.attempts and row.phase ~= 'orphaned' then  -- It had replaced a budgeted task.
  args.outcome.source = row.tag
  conclude(row, args.outcome)
  row.undelivered = nil
  retire(row)
elseif is_live and not (row.attempts or row.resumed) and row.try == 0 then
  -- It was sent in an outage, and its row would keep its job live.
  if args.found and args.outcome.state ~= 'completed' then
    conclude(row, args.outcome)
    retire(row)
  else
    remove(row)
  end
end
return reply({})
