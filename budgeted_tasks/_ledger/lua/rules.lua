-- Put before every script, after records.lua: the transitions that the scripts share.

-- The earliest cancel that applies to a record, with the earliest force among them.
local function flag_of(rec)
  local keys, first, force, kill = {PREFIX .. 'f:' .. rec.tag}, nil, NEVER, nil
  for _, tag in frames(rec.scopes) do keys[#keys + 1] = PREFIX .. 'f:' .. tag end
  local since = rec.since or 0
  for _, json in ipairs(call('MGET', unpack(keys))) do
    local flag = json and cjson.decode(json)
    if flag and flag.at >= since then
      if not first or flag.at < first.at then first = flag end
      if flag.force and flag.force >= since then
        force, kill = math.min(force, flag.force), kill or flag.kill
      end
    end
  end
  if first then first.force, first.kill = force < NEVER and force or nil, kill end
  return first
end

-- Lease a record to a process; with none, to the first reaper that asks.
local function hold(rec, owner)
  rec.owner, rec.renewed, rec.lease = owner, owner and now, owner and now + LEASE or now
end

local function release(rec)
  rec.owner, rec.renewed, rec.lease, rec.unsettled, rec.resend = nil, nil, nil, nil, nil
end

-- The one way into a final state. The record stays leased until its ending is settled.
local function decide(rec, ending, owner)
  rec.undelivered = rec.state == 'queued' and not rec.unsent or nil
  rec.state, rec.ended, rec.unsettled = ending.state, now, true
  rec.reason, rec.by, rec.error, rec.forced = ending.reason, ending.by, ending.error, ending.forced
  local flag = ending.state == 'cancelled' and flag_of(rec)
  rec.cause, rec.asked = ending.cause, flag and flag.at or nil
  rec.resend, rec.parked, rec.doom, rec.drain, rec.deaths, rec.ran = nil, nil, nil, nil, nil, nil
  hold(rec, owner)
end

-- Why a queued task may not start, if it may not. The first cause wins.
local function refusal(rec, needs)
  local flag, deadline, expires = flag_of(rec), deadline_of(rec), rec.expires or NEVER
  if flag and flag.at <= math.min(deadline, expires) then
    return {state = 'cancelled', reason = flag.reason, by = flag.by}
  end
  local cause = (expires <= math.min(now, deadline) and 'expires')
    or (deadline <= now and 'deadline')
    or (deadline <= (rec.eta or 0) and 'eta')
    or (deadline < now + (needs or 0) and 'needs')
  return cause and {state = 'timed_out', cause = cause} or nil
end

local function unheard_of(rec, attempt)
  return rec.state == 'queued' and rec.attempt ~= attempt and rec.dead ~= attempt
end

local function connected(owner)
  return call('PUBLISH', CHANNEL .. owner, '') > 0
end

-- Stalled is not dead: a lapsed lease counts only with the connection gone, or after six leases.
local function dead(rec)
  return rec.lease <= now and (now >= rec.renewed + 6 * LEASE or not connected(rec.owner))
end

-- Workers call this several times a lease. After a silence, Redis may have been out of reach, and
-- nobody is judged until all have had a full lease in which to renew.
local function calm()
  local pulse = get(PREFIX .. 'pulse') or {at = 0}
  if now - pulse.at > LEASE / 3 then pulse.calm = now + LEASE end
  pulse.at = now
  call('SET', PREFIX .. 'pulse', cjson.encode(pulse), 'PX', DAY)
  return now < pulse.calm
end

-- Deletes a key, but leaves unpublish.lua a minute in which to put it back.
local function set_aside(name, gen)
  local key = PREFIX .. name
  if call('EXISTS', key) == 0 then return false end
  call('RENAME', key, key .. ':' .. gen)
  return call('PEXPIRE', key .. ':' .. gen, 60000)
end

-- The innermost chain or chord that waits on a task.
local function awaited_by(send)
  local found
  for kind, tag in frames(send.scopes) do
    if kind == 'c' and tag ~= send.tag then found = tag end
  end
  return found
end

-- When another workflow takes a task's id, an unlisted record stands in for the displaced send. A
-- reaper settles it like any other, which ends the steps that waited on that send alone.
local function stand_in(send)
  return {v = VERSION, tag = '~' .. send.tag .. send.gen, id = send.id, name = send.name,
          state = 'queued', gen = send.gen, created = now, scopes = '', deadline = send.deadline,
          since = send.next_since or send.since, plain = true, unsent = true, displaced = true}
end

local function give_up(left, cause)
  local reason = 'another send took the id ' .. left.id
  decide(left, {state = 'cancelled', reason = reason, cause = cause})
end

-- A send that is running may yet complete, so finish.lua decides its stand-in. While the new send
-- is `undelivered` it may be taken back, so the stand-in waits for its sender's word, or a minute.
local function displace(send, by, undelivered)
  if not send.kept or awaited_by(send) == awaited_by(by) then return nil end
  local left, message = stand_in(send), call('GET', PREFIX .. 'k:' .. send.tag)
  if not message then return nil end
  left.kept, left.body = send.kept, send.body
  call('SET', PREFIX .. 'k:' .. left.tag, message)
  if left.body then call('HINCRBY', PREFIX .. 'b:' .. left.body, 'users', 1) end
  if send.ran ~= send.gen then
    give_up(left)
    if undelivered then left.lease = now + 60000 end
  end
  save(left)
  return left
end

-- Cursors and steps were made for one call's arguments. Under others they would skip work.
local function forget_progress(rec, gen)
  set_aside('j:' .. rec.tag, gen or rec.gen)
  rec.confirmed = nil
end

-- A sender may know a task only by its name. Then the workers have said what kind it is.
local function classify(rec, task)
  local kind = task.kind or call('HGET', PREFIX .. 'names', task.name) or 'plain'
  rec.plain, rec.resumable, rec.kind = kind == 'plain' or nil, kind == 'resumable' or nil, nil
end

-- A record for a step that a workflow has yet to send.
local function unsent(step)
  step.v, step.state, step.created, step.gen, step.unsent = VERSION, 'queued', now, 0, true
  classify(step, step)
  return step
end

-- The keys of a task's effects that are in doubt: about 100, unless `most` says otherwise.
local function doubts_of(rec, most)
  if not rec.resumable then return nil end
  local key, found, cursor = PREFIX .. 'u:' .. rec.tag, {}, '0'
  repeat
    local page = call('HSCAN', key, cursor, 'COUNT', 100)
    cursor = page[1]
    for i = 1, #page[2], 2 do
      local effect = get(PREFIX .. 'e:' .. page[2][i])
      if effect and effect.state == 'intended' then
        found[#found + 1] = page[2][i + 1]
      else
        call('HDEL', key, page[2][i])  -- Another run of the job has settled it.
      end
    end
  until cursor == '0' or #found >= (most or 100)
  return found[1] and found or nil
end

-- Whether a live attempt is between an effect's intent and its outcome.
local function in_hand(effect)
  if not effect.attempt then return false end
  if not effect.task then return now < effect.at + 6 * LEASE end  -- Outside a worker: no lease.
  local holder = get(PREFIX .. 't:' .. effect.task)
  return holder and holder.state == 'running' and holder.attempt == effect.attempt
end
