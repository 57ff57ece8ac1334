-- Keep a message that cannot run now, to be sent again if the task needs another attempt.
-- args: tag, gen, body, quiet (only keep it), death (it killed a process). ARGV 6, 7: the message.
local rec = load(args.tag)
if rec and not final(rec) and not rec.unsent and (args.gen or rec.gen) >= rec.gen then
  keep_message(rec)
  if args.death then rec.deaths = (rec.deaths or 0) + 1 end
  if args.quiet then
    -- Nothing more.
  elseif rec.state == 'running' then
    rec.parked = rec.gen
  elseif (rec.deaths or 0) >= 3 then
    decide(rec, {state = 'unknown', reason = 'Its process died 3 times without progress'})
  elseif not rec.resend then
    rec.resend = true
    hold(rec)
  end
  save(rec)
end
return reply({})
