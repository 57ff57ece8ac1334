-- Reads and writes rows, and keeps the indexes around them in step.
--
-- A row is one send of a task. The send that holds the task's id is at `s:TAG`, and only that one
-- is listed. One that has lost the id, or has yet to get it, is `aside`, at `s:TAG:SEND`.
local import_version1  -- See version1.lua.
local rows, filed = {}, {}  -- By key, each row that was read; by row, where it is filed.

local function key_of(row)
  return PREFIX .. 's:' .. row.tag .. (row.aside and ':' .. row.send or '')
end

local function message_key(row)
  return PREFIX .. 'k:' .. row.tag .. ':' .. row.send
end

-- Whether a cancel or a deadline ends this row directly. A step that waits takes the ending of the
-- step before it instead, unless it has been given a message by expose.lua.
local function answerable(row)
  if row.aside or row.outcome then return false end
  if row.phase == 'waiting' then return row.kept ~= nil end
  return row.kind ~= 'plain'
end

local function ttl_of(row)
  if row.outcome and row.outcome.state == 'needs_review' then return REVIEW_RETENTION end
  if row.phase == 'done' and not row.undelivered then return RETENTION end
  return math.max(now, row.deadline and shared_deadline(row) or 0, row.own or 0, row.eta or 0) - now + FLAG_RETENTION
end

-- Tasks that were cancelled before their start come by the thousand. They stand this much earlier
-- on the agenda, below zero, where they hold up no deadline and no death.
local BULK = 2 ^ 43

-- Where a row belongs. Comparing two of these spares most writes.
local function place_of(row)
  local phase, live, due = row.phase, answerable(row), row.due
  if live and (phase == 'ready' or phase == 'waiting') then
    due = math.min(deadline_of(row), row.expires or NEVER)
  elseif due and due <= now and row.outcome and row.outcome.state == 'cancelled' and not row.attempts then
    due = due - BULK
  end
  local is_plain = row.kind == 'plain' and not row.attempts
  local listed = not (row.aside or is_plain)
  return {listed = listed, unlisted = not listed and phase == 'done' or nil,
          plain_in = is_plain and not row.aside and row.job, live = live,
          state = row.outcome and row.outcome.state
            or (phase == 'running' or phase == 'orphaned') and 'running' or 'queued',
          name = row.name, scopes = row.scopes, labels = row.labels, root = row.root, job = row.job,
          stopped = not row.aside and (row.held or row.outcome
            and (row.outcome.state ~= 'completed' or row.outcome.replaces and row.waited)) or nil,
          holder = row.holder, due = due ~= NEVER and due or nil}
end

local function has_expired(tag)
  return call('EXISTS', PREFIX .. 's:' .. tag, PREFIX .. 't:' .. tag) == 0
end

-- Rows expire unseen, so an index sheds some dead entries now and then as it takes new ones.
local function shed(key)
  local old = call('ZCOUNT', key, '-inf', now - RETENTION)
  if old == 0 then return end
  local last = math.floor(time[2] / 16) % old
  for _, tag in ipairs(call('ZRANGE', key, math.max(last - 47, 0), last)) do
    if has_expired(tag) then call('ZREM', key, tag) end
  end
end

-- A job, a group, a block and a plain step have small keys that outlast their rows. An entry of
-- `LEFTOVERS` is their tag and that of the chain which they are in, and its score says from when they
-- may be shed. `UNLISTED` has the rows that are done and have no status, by when they expire.
local LEFTOVERS, UNLISTED = PREFIX .. 'leftovers', PREFIX .. 'unlisted'

local function note_leftover(tag, chain, leases)
  if call('ZADD', LEFTOVERS, now + (leases or 1) * LEASE, tag .. (chain or '')) == 1 then
    outlast(LEFTOVERS, FLAG_RETENTION)
  end
end

local function index_ttl(row, ttl)
  return row.kind == 'resumable' and math.max(ttl, REVIEW_RETENTION) or ttl
end

-- The functions below file a row when they are given a `ttl`, and otherwise take it out.
local function index(row, name, ttl)
  local key = PREFIX .. 'i:' .. name
  if not ttl then return call('ZREM', key, row.tag) end
  call('ZADD', key, row.created, row.tag)
  if time[2] % 16 == 0 then shed(key) end
  outlast(key, index_ttl(row, ttl))
end

-- The index of one workflow or one label soon takes no more entries. If it would then outlast its
-- rows by long, `LINGERING` has its name, by when shed.lua is to look for dead entries in it.
local LINGERING = PREFIX .. 'lingering'

local function small_index(row, name, ttl)
  index(row, name, ttl)
  if not ttl then
    if call('EXISTS', PREFIX .. 'i:' .. name) == 0 then call('ZREM', LINGERING, name) end
  elseif index_ttl(row, ttl) > 2 * RETENTION then
    call('ZADD', LINGERING, now + RETENTION + LEASE, name)
    outlast(LINGERING, index_ttl(row, ttl))
  end
end

local function by_name(row, place, ttl)
  if not place.listed then return end
  index(row, 'all', ttl)
  index(row, 'name:' .. place.name, ttl)
  if place.root then small_index(row, 'in:' .. place.root, ttl) end
  for name, value in pairs(place.labels or {}) do small_index(row, 'label:' .. name .. '=' .. value, ttl) end
  for kind, tag in frames(place.scopes) do
    if kind == 'b' or kind == 'g' then small_index(row, 'in:' .. tag, ttl) end
  end
end

local function in_job(row, place, ttl)
  local key, field = PREFIX .. 'p:' .. place.job, place.state .. ' ' .. place.name
  if not ttl then return call('HEXISTS', key, field) == 1 and call('HINCRBY', key, field, -1) end
  call('HINCRBY', key, field, 1)
  if row.outcome then
    if (tonumber(call('HGET', key, 'ended')) or 0) < row.outcome.at then
      call('HSET', key, 'ended', row.outcome.at)
    end
  elseif row.started and call('HEXISTS', key, 'started') == 0 then
    call('HSET', key, 'started', row.started)
  end
  outlast(key, ttl)
end

-- A plain step is not among a job's tasks, and has a row only until it is sent. Till then it keeps
-- its job live, and if it is stopped instead, the job has not completed. An ending that was only found
-- in the result backend counts until the step has a row again, or is sent.
local function forget_found(row, job)
  call('HDEL', PREFIX .. 'c:' .. job, 'found ' .. row.tag)
end

local function as_plain_step(row, place, ttl)
  local key, field = PREFIX .. 'c:' .. place.plain_in, 'plain ' .. place.state
  if ttl or call('HEXISTS', key, field) == 1 then call('HINCRBY', key, field, ttl and 1 or -1) end
  if ttl then
    forget_found(row, place.plain_in)
    outlast(key, ttl)
  end
  if place.state == 'queued' then index(row, 'plain:' .. place.plain_in, ttl) end
  notify(place.plain_in)
end

local function by_state(row, place, ttl)
  if place.plain_in then return as_plain_step(row, place, ttl) end
  if not place.listed then return end
  if place.job then in_job(row, place, ttl) end
  -- Most rows end `completed`, so those are found among all the others.
  if place.state ~= 'completed' then index(row, 'state:' .. place.state, ttl) end
  local chain  -- That of the frame before.
  for kind, tag in frames(place.scopes) do
    local key = PREFIX .. 'c:' .. tag
    if (kind == 'b' or kind == 'g') then notify(tag) end
    if ttl and (kind == 'b' or kind == 'g') then
      if call('HINCRBY', key, place.state, 1) == 1 and row.outcome and tag ~= place.job then
        note_leftover(tag, chain)
      end
      outlast(key, ttl)
    elseif kind == 'b' or kind == 'g' then
      -- A group that was sent again counts from then.
      local counted = call('HMGET', key, place.state, 'since')
      if counted[1] and (place.live or row.created >= (tonumber(counted[2]) or 0)) then
        call('HINCRBY', key, place.state, -1)
      end
    end
    chain = kind == 'c' and tag or nil
  end
end

local function as_member(row, place, ttl)
  for _, tag in frames(place.live and place.scopes) do
    call(ttl and 'SADD' or 'SREM', PREFIX .. 'm:' .. tag, row.tag)
    if ttl then outlast(PREFIX .. 'm:' .. tag, ttl) end
  end
end

local function for_resume(row, place, ttl)
  for kind, tag in frames(place.stopped and place.scopes) do
    if kind ~= 's' then small_index(row, 'stopped:' .. tag, ttl) end
  end
end

local function refile(row, after, ttl)
  local before, name = filed[row] or {}, row.tag .. row.send
  local moved = before.listed ~= after.listed or before.name ~= after.name
    or before.root ~= after.root or before.scopes ~= after.scopes or before.labels ~= after.labels
  if moved then
    by_name(row, before)
    by_name(row, after, ttl)
  end
  if moved or before.state ~= after.state or before.plain_in ~= after.plain_in then
    by_state(row, before)
    by_state(row, after, ttl)
  end
  if moved or before.live ~= after.live then
    as_member(row, before)
    as_member(row, after, ttl)
  end
  if moved or before.stopped ~= after.stopped or (after.stopped and before.state ~= after.state) then
    for_resume(row, before)
    for_resume(row, after, ttl)
  end
  if after.unlisted then
    call('ZADD', UNLISTED, now + ttl, name)
    outlast(UNLISTED, ttl)
  elseif before.unlisted then
    call('ZREM', UNLISTED, name)
  end
  if before.holder ~= after.holder then
    if before.holder then call('SREM', PREFIX .. 'w:' .. before.holder, name) end
    if after.holder then
      call('SADD', PREFIX .. 'w:' .. after.holder, name)
      call('PEXPIRE', PREFIX .. 'w:' .. after.holder, REVIEW_RETENTION)
    end
  end
  if after.due and after.due ~= before.due then
    call('ZADD', PREFIX .. 'agenda', after.due, name)
    outlast(PREFIX .. 'agenda', ttl)
  elseif before.due and not after.due then
    call('ZREM', PREFIX .. 'agenda', name)
  end
  filed[row] = after
end

local function parse(key, json)
  local row = decode(key, json)
  if not row then return nil end
  if not (row.v == 2 and row.tag and row.id and row.send and row.phase and row.try and row.name) then
    return set_aside(key, 'it is no row of version 2')
  end
  local ok, place = pcall(place_of, row)
  if not ok then return set_aside(key, place) end
  rows[key], filed[row] = row, place
  return row
end

-- The row that holds an id.
local function load(tag)
  local key = PREFIX .. 's:' .. tag
  if rows[key] == nil then
    local found = call('MGET', key, PREFIX .. 't:' .. tag)
    rows[key] = parse(key, found[1]) or false
    if found[2] then import_version1(tag) end
  end
  return rows[key] or nil
end

-- A send that has no token may still say, after a dot, which workflow it is part of.
local function workflow_of(send)
  return string.match(send, '^~%d+%.(.+)')
end

local function may_be_one(send, other)
  if string.sub(send, 1, 1) ~= '~' or string.sub(other, 1, 1) ~= '~' then return false end
  local workflow, others = workflow_of(send), workflow_of(other)
  return workflow == others or not workflow or not others
end

-- The row of one send. A sender of version 1, or one without the library, names no send: its
-- call goes by "~" and its time, and any other message ("") means whichever send holds the id.
local function find(tag, send, try)
  local row = load(tag)
  if not row then
    -- A send that is yet to get the id may be aside.
  elseif row.send == send or send == '' then
    return row
  elseif try and may_be_one(send, row.send)
      and try <= (row.try > 0 and row.try or row.outcome and row.outcome.at or NEVER) then
    return row
  end
  local key = PREFIX .. 's:' .. tag .. ':' .. send
  if rows[key] == nil then rows[key] = parse(key, call('MGET', key)[1]) or false end
  return rows[key] or nil
end

-- A task's message is kept apart from its row. The body of a chord, the same in every member's
-- message, is kept once and counted. `kept` is "whole" with the arguments, "large" if only the
-- broker has them, as they are too large to copy or Redis has evicted the copy, and else "part".
local function discard_message(row)
  if row.kept then call('DEL', message_key(row)) end
  if row.body and call('HINCRBY', PREFIX .. 'b:' .. row.body, 'users', -1) <= 0 then
    call('DEL', PREFIX .. 'b:' .. row.body)
  end
  row.kept, row.body = nil, nil
end

local function keep_message(row)
  discard_message(row)
  if not ARGV[5] then return end
  row.kept, row.body = args.kept, args.body
  call('SET', message_key(row), ARGV[5])
  if row.body and call('HINCRBY', PREFIX .. 'b:' .. row.body, 'users', 1) == 1 then
    call('HSET', PREFIX .. 'b:' .. row.body, 'data', ARGV[6])
  end
end

-- Whether `resume` may yet need an ended row's message: to run the task again, or to go on with its
-- chain if it was taken for dead and then completes.
local function may_be_resumed(row)
  local outcome = row.outcome
  if row.aside then return false end
  if outcome.state == 'completed' then return row.waited and outcome.replaces end
  return row.kind == 'resumable' or row.keeps
    or (row.waited and outcome.state == 'unknown' and row.attempt and row.attempt.dead and not row.attempt.death)
end

-- `quietly`: nothing has changed that a watcher would see.
local function save(row, quietly)
  local key, ttl = key_of(row), ttl_of(row)
  local resumable = row.kind == 'resumable' and not row.aside
  if row.phase == 'done' and not may_be_resumed(row) then
    discard_message(row)
    if resumable then call('DEL', PREFIX .. 'j:' .. row.tag) end
  end
  if row.kept and call('PEXPIRE', message_key(row), ttl) == 0 then row.kept = 'large' end
  call('SET', key, cjson.encode(row), 'PX', ttl)
  rows[key] = row
  if row.body then outlast(PREFIX .. 'b:' .. row.body, ttl) end
  if resumable then call('PEXPIRE', PREFIX .. 'j:' .. row.tag, ttl) end
  if row.joins and not row.aside then  -- The members of its chords are listed until it completes.
    call('PEXPIRE', PREFIX .. 'h:' .. row.tag, row.outcome and row.outcome.state == 'completed' and 0 or ttl)
  end
  refile(row, place_of(row), ttl)
  if not quietly then notify(row.tag) end
end

-- Takes a row out of Redis, to be forgotten or saved under its other key.
local function unsave(row)
  call('DEL', key_of(row))
  rows[key_of(row)] = false
  refile(row, {})
  notify(row.tag)
end

local function remove(row)
  discard_message(row)
  unsave(row)
end
