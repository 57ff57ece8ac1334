-- Read or write a resumable task's cursors and steps. Only the live attempt may.
-- args: tag, attempt, field, value (none to read), confirmed (how many items the value confirms);
--       or tag and forget, to drop them all from a task that has ended.
-- Reply: verdict ("done", "lost" or "missing"), value.
local rec, key = load(args.tag), PREFIX .. 'j:' .. args.tag
if args.forget then
  if rec and final(rec) then
    forget_progress(rec)
    save(rec)
  end
  return reply({verdict = 'done'})
end
if not rec or rec.amnesia then return reply({verdict = 'missing'}) end
if rec.state ~= 'running' or rec.attempt ~= args.attempt then return reply({verdict = 'lost'}) end

local stored = call('HGET', key, args.field) or nil
if not args.value then return reply({verdict = 'done', value = stored}) end
if args.value ~= stored then  -- Otherwise it is this very call, repeated after a lost reply.
  call('HSET', key, args.field, args.value)
  rec.deaths, rec.confirmed = nil, (rec.confirmed or 0) + (args.confirmed or 0)
  save(rec)
end
return reply({verdict = 'done'})
