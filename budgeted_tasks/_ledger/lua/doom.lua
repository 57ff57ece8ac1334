-- A worker's main process says that an attempt's process is dead or about to be killed. The reaper
-- gives it this ending once the process's connection is gone.
-- args: tag, attempt, ending, redelivers.
-- Reply: verdict ("doomed", "over", or "unstarted" if the attempt never began).
local rec = load(args.tag)
if not rec then return reply({verdict = 'unstarted'}) end
if rec.state == 'running' and (rec.attempt == args.attempt or rec.dead == args.attempt) then
  rec.redelivers = args.redelivers
  if not rec.doom then
    local flag = args.ending.forced and flag_of(rec)
    rec.doom = args.ending
    if flag and flag.at <= deadline_of(rec) then
      rec.doom = {state = 'cancelled', reason = flag.reason, by = flag.by, forced = true}
    end
    if rec.attempt == args.attempt then rec.lease, rec.renewed = now, now end
  end
  save(rec)
  return reply({verdict = 'doomed'})
end
if rec.state == 'queued' and rec.dead == args.attempt and not rec.resend and not args.redelivers
    and not rec.resumable and rec.gen == args.gen then
  -- A reaper came first, and counted on the broker to deliver the message again.
  decide(rec, args.ending)
  save(rec)
end
local known = final(rec) or rec.attempt == args.attempt or rec.dead == args.attempt
return reply({verdict = known and 'over' or 'unstarted'})
