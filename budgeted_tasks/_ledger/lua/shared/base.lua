-- What every script starts with. docs/ledger.md lists the keys and the fields of a row.
-- KEYS: 1 the prefix of every key that the script touches; on a Cluster, 2 that prefix followed by
--       which partition this is, such as "7/48".
-- ARGV: 1 the prefix of channels, 2 the lease, 3 the retention, 4 the script's `args` as JSON,
--       5 and 6 a message and its chord's body, where a script takes them.
-- Times are Unix milliseconds on Redis's clock. Every script is safe to run twice.
local PREFIX, CHANNEL, LEASE, RETENTION = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local args = cjson.decode(ARGV[4])
local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local PARTITION, PARTITIONS
if KEYS[2] then
  PARTITION, PARTITIONS = string.match(KEYS[2], '(%d+)/(%d+)$')
  PARTITION, PARTITIONS = tonumber(PARTITION), tonumber(PARTITIONS)
  now = now + (args.lag or 0)  -- This node's clock is that far behind the ledger's.
end

local DAY, NEVER = 86400000, math.huge
local REVIEW_RETENTION, FLAG_RETENTION = math.max(30 * DAY, RETENTION), math.max(DAY, RETENTION)
local unreadable, spreads  -- The keys that this call has set aside; see `spread`.

-- Every reply starts with the time, by which the caller corrects its clock.
local function reply(value)
  value.unreadable, value.spreads = unreadable, spreads
  return time[1] .. ' ' .. time[2] .. ' ' .. cjson.encode(value)
end

local function outlast(key, ttl)
  if call('PTTL', key) < ttl then call('PEXPIRE', key, ttl + 60000) end
end

-- One value that cannot be read must not stop the work on all the others.
local function set_aside(key, why)
  local aside = PREFIX .. 'unreadable:' .. string.sub(key, #PREFIX + 1)
  if call('EXISTS', key) == 1 then call('RENAME', key, aside) end
  call('PEXPIRE', aside, REVIEW_RETENTION)
  unreadable = unreadable or {}
  unreadable[aside] = tostring(type(why) == 'table' and why.err or why)
end

local function decode(key, json)
  if not json then return nil end
  local ok, value = pcall(cjson.decode, json)
  if ok and type(value) == 'table' then return value end
  set_aside(key, ok and 'it is no JSON object' or value)
end

local function get(key)
  return decode(key, call('MGET', key)[1])
end

-- A worker's lease covers every row that it holds. `workers` has the time when each one lapses.
local function renew(worker)
  if call('ZADD', PREFIX .. 'workers', now + LEASE, worker) == 1 or time[2] % 64 == 0 then
    call('PEXPIRE', PREFIX .. 'workers', REVIEW_RETENTION)
  end
end

-- Apps may share a ledger, and each must settle only its own tasks. An app's identity has three parts:
-- 3 characters for its result backend and 3 for its broker and default queue, all without the hosts,
-- and 4 for the hosts. `args.app` is the caller's. A row's `route` is its sender's identity, and 3
-- characters for its queue. A row of version 1 has none, and any worker settles it.
--
-- One app's senders and workers may spell their settings differently. So workers also answer for
-- every route by which they have received a message.
local function answers_for(route)
  return not route or string.sub(route, 1, 10) == args.app
    or call('EXISTS', PREFIX .. 'r:' .. route .. (args.app or '')) == 1
end

-- How far this clock is ahead of the caller's, if that is much.
local function offset_of(clock)
  return clock and math.abs(now - clock) > 250 and now - clock or nil
end

-- Stores ARGV 5 as the queue's Redis result backend would.
local function store_result(result)
  call('SET', result.key, ARGV[5], unpack(result.expires and {'EX', result.expires} or {}))
  call('PUBLISH', result.key, ARGV[5])
end

-- Yields the kind and the tag of each scope.
local function frames(scopes)
  return string.gmatch(scopes or '', '(.)(............)')
end

-- JSON has no way to tell an empty list from an empty object.
local function unless_empty(list)
  return list[1] and list or nil
end
