-- The first attempt at a lone task that has no deadline yet.
local row, key = lone_row({tag = 1, send = 1, try = 1, attempt = 1, worker = 1, host = 1, budget = 1,
                           redelivers = 1, note = 1, app = 1, clock = 1})
if row and row.phase == 'ready' and args.attempt and has_only(row, {
    v = 1, id = 1, tag = 1, name = 1, send = 1, try = 1, phase = 1, created = 1, queued = 1, queue = 1,
    quiet = 1, route = 1}) and answers_for(row.route) then
  local ttl, held = (args.budget or 0) + FLAG_RETENTION, PREFIX .. 'w:' .. args.worker
  row.phase, row.holder, row.worker = 'running', args.worker, args.host
  row.attempt = {id = args.attempt, redelivers = args.redelivers, note = args.note, budget = args.budget,
                 offset = offset_of(args.clock)}
  row.ran, row.started, row.attempts, row.own = row.try, now, 1, args.budget and now + args.budget
  call('SET', key, cjson.encode(row), 'PX', ttl)
  call('ZREM', PREFIX .. 'i:state:queued', row.tag)
  call('ZADD', PREFIX .. 'i:state:running', row.created, row.tag)
  outlast(PREFIX .. 'i:state:running', ttl)
  call('SADD', held, row.tag .. row.send)
  call('PEXPIRE', held, REVIEW_RETENTION)
  renew(args.worker)
  return reply({verdict = 'run', send = row.send, try = row.try, own = row.own})
end
