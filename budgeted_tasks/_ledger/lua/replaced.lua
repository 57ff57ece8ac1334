-- A plain task has ended in the place of a budgeted one that it replaced. Celery has settled it.
-- args: tag, ending.
local rec = load(args.tag)
if rec and rec.plain and rec.attempts and not final(rec) then
  decide(rec, args.ending)
  release(rec)
  rec.source, rec.undelivered = rec.tag, nil
  save(rec)
end
return reply({})
