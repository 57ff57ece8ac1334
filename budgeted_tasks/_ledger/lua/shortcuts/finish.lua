-- A lone task has completed, and nothing is left to settle.
local row, key = lone_row({tag = 1, send = 1, try = 1, attempt = 1, worker = 1, ending = 1, at = 1,
                           holds = 1, settled = 1, unheard = 1, result = 1})
if row and row.phase == 'running' and row.attempt.id == args.attempt and row.ran == row.try
    and args.settled and args.unheard and args.ending.state == 'completed'
    and has_only(args.ending, {state = 1})
    and has_only(row.attempt, {id = 1, redelivers = 1, note = 1, budget = 1, offset = 1})
    and has_only(row, {
      v = 1, id = 1, tag = 1, name = 1, send = 1, try = 1, phase = 1, created = 1, queued = 1, queue = 1,
      quiet = 1, holder = 1, worker = 1, attempt = 1, ran = 1, started = 1, attempts = 1, own = 1,
      route = 1})
    and not (args.result and call('EXISTS', args.result.key) == 1) then
  call('SREM', PREFIX .. 'w:' .. row.holder, row.tag .. row.send)
  call('ZREM', PREFIX .. 'i:state:running', row.tag)
  row.phase, row.holder, row.attempt = 'done', nil, {id = args.attempt}
  row.outcome = {state = 'completed', at = math.max(math.min(args.at or now, now), row.started)}
  call('SET', key, cjson.encode(row), 'PX', ARGV[3])
  if args.result then store_result(args.result) end
  return reply({verdict = 'done'})
end
