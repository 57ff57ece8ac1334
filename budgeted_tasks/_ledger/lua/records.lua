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

-- The keys that mention a record: indexes for `find`, counts by state, and live members.
local function mentions(rec)
  local found = {}
  local listed, live = not rec.plain or rec.attempts, answerable(rec) and not final(rec)
  for kind, tag in frames(rec.scopes) do
    if listed and (kind == 'b' or kind == 'g') then
      found['i:in:' .. tag], found['c:' .. tag .. rec.state] = 'i', 'c'
    end
    if live and tag ~= rec.tag then found['m:' .. tag] = 'm' end
  end
  if not listed then return found end
  found['i:all'], found['i:name:' .. rec.name], found['i:state:' .. rec.state] = 'i', 'i', 'i'
  for name, value in pairs(rec.labels or {}) do found['i:label:' .. name .. '=' .. value] = 'i' end
  if rec.root then found['i:in:' .. rec.root] = 'i' end
  return found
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

local function mention(rec, name, kind, ttl)
  local key = PREFIX .. name
  if kind == 'c' then
    key = PREFIX .. string.sub(name, 1, 14)
    call('HINCRBY', key, string.sub(name, 15), ttl and 1 or -1)
    ttl = ttl or RETENTION
  elseif not ttl then
    call(kind == 'i' and 'ZREM' or 'SREM', key, rec.tag)
  elseif kind == 'i' then
    call('ZADD', key, rec.created, rec.tag)
    if time[2] % 3 == 0 then trim(key) end
    ttl = rec.resumable and math.max(ttl, REVIEW_RETENTION) or ttl
  else
    call('SADD', key, rec.tag)
  end
  if ttl then outlast(key, ttl) end
end

local loaded = {}  -- By tag: how the record stood when it was last read or written.

local function load(tag)
  local json = call('GET', PREFIX .. 't:' .. tag)
  if not json then return nil end
  local rec = cjson.decode(json)
  loaded[tag] = {mentions = mentions(rec), due = due_of(rec)}
  return rec, json
end

local function relink(rec, after, due, ttl)
  local before = loaded[rec.tag] or {mentions = {}, due = NEVER}
  for name, kind in pairs(after) do
    if not before.mentions[name] then mention(rec, name, kind, ttl) end
  end
  for name, kind in pairs(before.mentions) do
    if not after[name] then mention(rec, name, kind) end
  end
  if due ~= before.due and due == NEVER then
    call('ZREM', DUE, rec.tag)
  elseif due ~= before.due then
    call('ZADD', DUE, due, rec.tag)
    outlast(DUE, ttl)
  end
  loaded[rec.tag] = {mentions = after, due = due}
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
  relink(rec, mentions(rec), due_of(rec), ttl)
end

local function remove(rec)
  discard_message(rec)
  call('DEL', PREFIX .. 't:' .. rec.tag)
  relink(rec, {}, NEVER)
end
