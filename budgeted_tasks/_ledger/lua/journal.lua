-- Read or write a resumable task's cursors and steps. Only the live attempt may.
-- args: tag, attempt, field, value (none to read).
-- Reply: verdict ("done", "lost" or "missing"), value.
local rec, key = load(args.tag), PREFIX .. 'j:' .. args.tag
if not rec then return reply({verdict = 'missing'}) end
if rec.state ~= 'running' or rec.attempt ~= args.attempt then return reply({verdict = 'lost'}) end
if not args.value then
  return reply({verdict = 'done', value = call('HGET', key, args.field) or nil})
end
call('HSET', key, args.field, args.value)
call('PEXPIRE', key, ttl_of(rec))
if rec.deaths or args.confirmed then
  rec.deaths, rec.confirmed = nil, (rec.confirmed or 0) + (args.confirmed or 0)
  save(rec)
end
return reply({verdict = 'done'})
