-- Hand a worker a small batch of what is due: orphaned attempts, tasks to send again, endings to
-- settle, and queued tasks whose time is up. First, free what dead workers held.
-- args: worker, app, names (the key of the task names that this worker knows), batch.
-- Reply: taken (rows, each now held by the caller; `foreign`: only other workers know its task);
--        released (rows that stay another app's, whose results the caller should store);
--        held_up ({send, chain}: a cancelled step of that workflow waits on those in that chain);
--        dead (a worker whose messages the caller must put back); more (ask again at once);
--        workers (how many there are); forgotten (Redis has lost the caller's `names`).
local OTHERS_FIRST = 1500  -- A worker that knows the task can run its hooks, so it goes first.
local UNCLAIMED = 60 * LEASE  -- After so long, an app may have moved to other hosts for good.
local AGENDA, ROUTES, APPS = PREFIX .. 'agenda', PREFIX .. 'routes', PREFIX .. 'apps'
local APP = args.app or ''
local DEAD = PREFIX .. 'dead_workers:' .. APP
local judging, taken, released, held_up = not is_too_soon_to_judge(), {}, {}, {}
show_up()
local more, forgotten = import_what_is_due(args.batch), nil

-- Does something to a row, which is set aside if that proves it unreadable.
local function with_row(tag, send, action)
  local row = find(tag, send)
  if not row then return false end
  local ok, why = pcall(action, row)
  if not ok then
    if string.find(type(why) == 'table' and why.err or why, 'OOM', 1, true) then error(why) end
    set_aside(key_of(row), why)
    rows[key_of(row)] = false
  end
  return ok
end

local function free_rows_of(worker)
  local held = PREFIX .. 'w:' .. worker
  for _, name in ipairs(call('SRANDMEMBER', held, args.batch)) do
    with_row(string.sub(name, 1, 12), string.sub(name, 13), function(row)
      if row.holder ~= worker then return end
      abandon(row)
      save(row)
    end)
    call('SREM', held, name)
  end
  if call('EXISTS', held) == 0 then
    call('ZREM', PREFIX .. 'workers', worker)
    if (PARTITION or 0) > 0 then return end  -- Its messages need putting back only once.
    -- Each app looks for them in its own broker.
    call('ZREMRANGEBYSCORE', APPS, '-inf', now - DAY)
    for _, app in ipairs(call('ZRANGE', APPS, 0, -1)) do
      call('ZADD', PREFIX .. 'dead_workers:' .. app, now, worker)
      outlast(PREFIX .. 'dead_workers:' .. app, DAY)
    end
  end
end

local function starts_like_ours(route, length)
  return string.sub(route, 1, length) == string.sub(APP, 1, length)
end

-- Moves another app's row to the agenda of its route. If that app has no worker and its result backend
-- looks like ours, it may be our own sender, whose caller must not wait. A spare result does no harm.
local function leave_to_its_app(row)
  local seen = tonumber(call('ZSCORE', APPS, string.sub(row.route, 1, 10))) or 0
  local may_release = row.phase == 'settling' and not row.released and starts_like_ours(row.route, 3)
  if may_release and seen < now - LEASE then
    row.released = true
    released[#released + 1] = shown(row)
  end
  save(row)
  local agenda = AGENDA .. ':' .. row.route
  if may_release and not row.released then  -- That worker may have been the app's last.
    call('ZADD', AGENDA, seen + LEASE + 1, row.tag .. row.send)
  else
    call('ZREM', AGENDA, row.tag .. row.send)
  end
  call('ZREMRANGEBYSCORE', agenda, '-inf', now - REVIEW_RETENTION)
  call('ZADD', agenda, now, row.tag .. row.send)
  call('SADD', ROUTES, row.route)
  outlast(agenda, ttl_of(row))
  outlast(ROUTES, ttl_of(row))
end

local function visit(row, is_unclaimed)
  local refused = answerable(row) and not row.holder and not row.due and refusal(row)
  if refused then conclude(row, refused) end
  if not row.due or row.due > now then return end
  local knows = row.kind == 'plain' or call('SISMEMBER', PREFIX .. args.names, row.name) == 1
  forgotten = forgotten or (not knows and call('EXISTS', PREFIX .. args.names) == 0) or nil
  if not (answers_for(row.route) or (is_unclaimed and knows)) then return leave_to_its_app(row) end
  -- A chord's sender, too, gets a full lease after an outage.
  local spared = not judging and row.outcome and row.outcome.cause == 'unsent' and row.due < now - 1000
  if spared or (not knows and now < row.due + OTHERS_FIRST) then
    save(row)
    return call('ZADD', AGENDA, now + 100, row.tag .. row.send)
  end
  move(row, row.phase, args.worker)
  save(row)
  taken[#taken + 1] = shown(row)
  taken[#taken].foreign = not knows and call('HEXISTS', PREFIX .. 'names', row.name) == 1 or nil
end

-- Returns when to look again: ever less often, since a budgeted step before it may take hours.
local function note_if_held_up(row)
  local chains = chains_before(row)
  local cancel = chains and cancel_of(row)
  if not cancel then return nil end
  for _, chain in ipairs(answers_for(row.route) and chains or {}) do
    held_up[#held_up + 1] = {row.send, chain}
  end
  return now + math.min(math.max(LEASE / 8, (now - cancel.latest) / 2), 6 * LEASE)
end

local lapsed = judging and call('ZRANGEBYSCORE', PREFIX .. 'workers', '-inf', now, 'LIMIT', 0, 100)
for _, worker in ipairs(lapsed or {}) do
  if worker ~= args.worker and is_dead(worker) then
    free_rows_of(worker)
    more = true
    break
  end
end

local due = call('ZRANGEBYSCORE', AGENDA, 0, now, 'LIMIT', 0, args.batch)
local room = math.max(args.batch - #due, math.ceil(args.batch / 4))  -- See `BULK`.
for _, name in ipairs(call('ZRANGEBYSCORE', AGENDA, '-inf', '(0', 'LIMIT', 0, room)) do
  due[#due + 1] = name
end
for _, name in ipairs(due) do
  local found = with_row(string.sub(name, 1, 12), string.sub(name, 13), function(row)
    visit(row)
    local next = filed[row].due or note_if_held_up(row)
    if not next then return call('ZREM', AGENDA, name) end
    if next > now then call('ZADD', AGENDA, next, name) end
    if next > now + DAY / 2 then save(row) end  -- It has been extended, and must not expire.
  end)
  if not found then call('ZREM', AGENDA, name) end
end

-- What the workers of other apps have left.
for _, route in ipairs(call('SMEMBERS', ROUTES)) do
  local agenda, is_ours = AGENDA .. ':' .. route, answers_for(route)
  local names = (is_ours or starts_like_ours(route, 6)) and call(
    'ZRANGEBYSCORE', agenda, '-inf', is_ours and '+inf' or now - UNCLAIMED, 'LIMIT', 0, math.max(args.batch - #taken, 0))
  for _, name in ipairs(names or {}) do
    more = true
    call('ZREM', agenda, name)
    with_row(string.sub(name, 1, 12), string.sub(name, 13), function(row) visit(row, true) end)
  end
  if call('EXISTS', agenda) == 0 then call('SREM', ROUTES, route) end
end

-- A large scope that has been cancelled is gone through a page at a time.
local sweep = #due < args.batch and call('HSCAN', PREFIX .. 'sweeps', 0, 'COUNT', 100)[2] or {}
if sweep[1] then
  local members = PREFIX .. 'm:' .. sweep[1]
  local page = call('SSCAN', members, sweep[2], 'COUNT', args.batch)
  for _, tag in ipairs(page[2]) do
    if not with_row(tag, '', visit) then call('SREM', members, tag) end
  end
  if page[1] == '0' then
    call('HDEL', PREFIX .. 'sweeps', sweep[1])
  else
    call('HSET', PREFIX .. 'sweeps', sweep[1], page[1])
  end
end

-- An order for the other partitions, whose caller has died or found one of them down.
local order = PARTITION and call('ZRANGEBYSCORE', PREFIX .. 'outbox', '-inf', now, 'LIMIT', 0, 1)[1]
if order then
  spreads = {order}
  call('ZADD', PREFIX .. 'outbox', now + LEASE / 4, order)
end

local dead = call('ZRANGEBYSCORE', DEAD, '-inf', now, 'LIMIT', 0, 1)[1]
if dead then call('ZADD', DEAD, now + LEASE / 2, dead) end
if taken[1] then renew(args.worker) end
return reply({taken = unless_empty(taken), released = unless_empty(released), dead = dead,
              held_up = unless_empty(held_up), forgotten = forgotten,
              more = more or #due >= args.batch or sweep[1] ~= nil or dead ~= nil,
              workers = call('ZCARD', PREFIX .. 'workers')})
