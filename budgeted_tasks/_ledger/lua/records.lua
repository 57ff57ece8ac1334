-- Put before every script: reading and writing a record, with all that is derived from it.
-- docs/ledger.md lists the keys and the fields. Times are Unix milliseconds on Redis's clock.
-- ARGV: 1 key prefix, 2 channel prefix, 3 lease, 4 retention, 5 the script's `args` as JSON,
--       6 and 7 blobs, where a script takes them.
local PREFIX, CHANNEL, LEASE, RETENTION = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local args = cjson.decode(ARGV[5])
local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local VERSION, DAY, NEVER = 1, 86400000, math.huge
local REVIEW_RETENTION = math.max(30 * DAY, RETENTION)
local DUE = PREFIX .. 'due'

-- Every reply starts with the time, by which the caller corrects its clock.
local function reply(value)
  return time[1] .. ' ' .. time[2] .. ' ' .. cjson.encode(value)
end

local function get(key)
  local json = call('GET', key)
  return json and cjson.decode(json) or nil
end

local function outlast(key, ttl)
  if call('PTTL', key) < ttl then call('PEXPIRE', key, ttl + 60000) end
end

local function final(rec)
  return rec.state ~= 'queued' and rec.state ~= 'running'
end

local function deadline_of(rec)
  return math.min(rec.deadline or NEVER, rec.own or NEVER)
end

-- Yields the kind and the tag of each scope.
local function frames(scopes)
  return string.gmatch(scopes, '(.)(............)')
end

local function ttl_of(rec)
  if rec.state == 'needs_review' then return REVIEW_RETENTION end
  if final(rec) and not rec.unsettled and not rec.undelivered then return RETENTION end
  local latest = math.max(now, rec.deadline or 0, rec.own or 0, rec.eta or 0)
  return latest - now + math.max(RETENTION, DAY)
end

-- Whether a cancel or a deadline ends this record directly. An unsent step takes the ending of the
-- step before it instead, unless that is a plain task, which may never have one.
local function answerable(rec)
  return rec.exposed or not (rec.unsent or rec.plain)
end

-- When the reaper should next look at a record.
local function due_of(rec)
  if rec.lease then return rec.lease end
  if rec.state == 'queued' and answerable(rec) then
    return math.min(deadline_of(rec), rec.expires or NEVER)
  end
  return NEVER
end

-- Records expire unseen, so an index sheds a few dead entries as it takes new ones.
local function trim(key)
  local old = call('ZCOUNT', key, '-inf', now - RETENTION)
  if old == 0 then return end
  local first = time[2] % old
  for _, tag in ipairs(call('ZRANGE', key, math.max(first - 7, 0), first)) do
    if call('EXISTS', PREFIX .. 't:' .. tag) == 0 then call('ZREM', key, tag) end
  end
end

-- What the keys around a record say of it. Comparing two of these spares most writes.
local function outline(rec)
  return {listed = not rec.plain or rec.attempts ~= nil, live = answerable(rec) and not final(rec),
          state = rec.state, name = rec.name, scopes = rec.scopes, labels = rec.labels,
          root = rec.root, due = due_of(rec)}
end

-- These four add a record to the keys around it when given a `ttl`, and otherwise take it out.
local function index(rec, name, ttl)
  local key = PREFIX .. 'i:' .. name
  if not ttl then return call('ZREM', key, rec.tag) end
  call('ZADD', key, rec.created, rec.tag)
  if time[2] % 3 == 0 then trim(key) end
  outlast(key, rec.resumable and math.max(ttl, REVIEW_RETENTION) or ttl)
end

local function by_place(rec, as, ttl)
  if not as.listed then return end
  index(rec, 'all', ttl)
  index(rec, 'name:' .. as.name, ttl)
  if as.root then index(rec, 'in:' .. as.root, ttl) end
  for name, value in pairs(as.labels or {}) do index(rec, 'label:' .. name .. '=' .. value, ttl) end
  for kind, tag in frames(as.scopes) do
    if kind == 'b' or kind == 'g' then index(rec, 'in:' .. tag, ttl) end
  end
end

local function by_state(rec, as, ttl)
  if not as.listed then return end
  index(rec, 'state:' .. as.state, ttl)
  for kind, tag in frames(as.scopes) do
    if kind == 'b' or kind == 'g' then
      call('HINCRBY', PREFIX .. 'c:' .. tag, as.state, ttl and 1 or -1)
      outlast(PREFIX .. 'c:' .. tag, ttl or RETENTION)
    end
  end
end

local function as_member(rec, as, ttl)
  for _, tag in frames(as.live and as.scopes or '') do
    if tag ~= rec.tag then
      call(ttl and 'SADD' or 'SREM', PREFIX .. 'm:' .. tag, rec.tag)
      if ttl then outlast(PREFIX .. 'm:' .. tag, ttl) end
    end
  end
end

local ABSENT = {due = NEVER}
local loaded = {}  -- By tag: the record's outline when it was last read or written.

local function load(tag)
  local json = call('GET', PREFIX .. 't:' .. tag)
  if not json then return nil end
  local rec = cjson.decode(json)
  loaded[tag] = outline(rec)
  return rec, json
end

local function relink(rec, after, ttl)
  local before = loaded[rec.tag] or ABSENT
  local moved = before.listed ~= after.listed or before.name ~= after.name or before.root ~= after.root
    or before.scopes ~= after.scopes or before.labels ~= after.labels
  if moved then
    by_place(rec, before)
    by_place(rec, after, ttl)
  end
  if moved or before.state ~= after.state then
    by_state(rec, before)
    by_state(rec, after, ttl)
  end
  if moved or before.live ~= after.live then
    as_member(rec, before)
    as_member(rec, after, ttl)
  end
  if after.due ~= before.due and after.due == NEVER then
    call('ZREM', DUE, rec.tag)
  elseif after.due ~= before.due then
    call('ZADD', DUE, after.due, rec.tag)
    outlast(DUE, ttl)
  end
  loaded[rec.tag] = after
end

-- A task's message is kept apart from its record. The body of a chord, the same in every member's
-- message, is kept once and counted. `kept` is "whole" with the arguments, else "part".
local function discard_message(rec)
  if rec.kept then call('DEL', PREFIX .. 'k:' .. rec.tag) end
  if rec.body and call('HINCRBY', PREFIX .. 'b:' .. rec.body, 'users', -1) <= 0 then
    call('DEL', PREFIX .. 'b:' .. rec.body)
  end
  rec.kept, rec.body = nil, nil
end

local function keep_message(rec)
  discard_message(rec)
  if not ARGV[6] then return end
  rec.kept, rec.body = args.kept, args.body
  call('SET', PREFIX .. 'k:' .. rec.tag, ARGV[6])
  if rec.body and call('HINCRBY', PREFIX .. 'b:' .. rec.body, 'users', 1) == 1 then
    call('HSET', PREFIX .. 'b:' .. rec.body, 'data', ARGV[7])
  end
end

local function save(rec)
  local ttl = ttl_of(rec)
  if final(rec) and not rec.unsettled and (rec.state == 'completed' or not rec.resumable) then
    discard_message(rec)
    if rec.resumable then call('DEL', PREFIX .. 'j:' .. rec.tag) end
  end
  call('SET', PREFIX .. 't:' .. rec.tag, cjson.encode(rec), 'PX', ttl)
  if rec.kept then call('PEXPIRE', PREFIX .. 'k:' .. rec.tag, ttl) end
  if rec.body then outlast(PREFIX .. 'b:' .. rec.body, ttl) end
  if rec.resumable then call('PEXPIRE', PREFIX .. 'j:' .. rec.tag, ttl) end
  relink(rec, outline(rec), ttl)
end

local function remove(rec)
  discard_message(rec)
  call('DEL', PREFIX .. 't:' .. rec.tag)
  relink(rec, ABSENT)
end
