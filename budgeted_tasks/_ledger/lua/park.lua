-- Keep a message that cannot run now, to be sent again if the task needs another attempt.
-- args: tag, gen, body, quiet (only keep it), last_death (it killed a process; at this many deaths
--       it is given up). ARGV 6, 7: the message.
local rec = load(args.tag)
if rec and not final(rec) and not rec.unsent and (args.gen or rec.gen) >= rec.gen then
  keep_message(rec)
  if args.last_death then rec.deaths = (rec.deaths or 0) + 1 end
  if args.quiet then
    -- Nothing more.
  elseif rec.state == 'running' then
    rec.parked = rec.gen
  elseif args.last_death and rec.deaths >= args.last_death then
    local reason = 'Its process died ' .. rec.deaths .. ' times without progress'
    decide(rec, {state = 'unknown', reason = reason})
  elseif not rec.resend then
    rec.resend = true
    hold(rec)
  end
  save(rec)
end
return reply({})
