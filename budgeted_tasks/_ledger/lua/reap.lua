-- Take a small batch of what is due: endings to settle, tasks to send again, queued tasks whose
-- time is up, and attempts whose process is dead.
-- args: owner, names (the key of the task names that this worker knows), batch.
-- Reply: records, each now leased to the caller (`foreign`: only other workers know its task);
--        more (whether to ask again at once).
local OTHERS_FIRST = 1500  -- A worker that knows the task can run its hooks, so it goes first.
local judging, taken = not calm(), {}

local function knows(rec)
  return rec.plain or call('SISMEMBER', PREFIX .. args.names, rec.name) == 1
end

local function later(rec, delay)
  call('ZADD', DUE, now + delay, rec.tag)
end

local function take(rec)
  if rec.state == 'running' then
    -- The taker ends the attempt in its place, once it has asked the result backend.
    if rec.attempt ~= rec.owner then rec.dead = rec.attempt end
    rec.attempt = args.owner
  elseif rec.owner then
    rec.deaths = (rec.deaths or 0) + 1
  end
  hold(rec, args.owner)
  save(rec)
  rec.doubts = doubts_of(rec)
  rec.foreign = not knows(rec) and call('HEXISTS', PREFIX .. 'names', rec.name) == 1 or nil
  taken[#taken + 1] = rec
end

local function visit(rec)
  local ending = not rec.lease and refusal(rec)
  if ending then decide(rec, ending) end
  if not rec.lease then return end
  if now < rec.lease + OTHERS_FIRST and not knows(rec) then
    if ending then save(rec) end
    later(rec, 100)
  elseif not rec.owner then
    take(rec)
  elseif rec.doom and rec.attempt ~= rec.owner then
    -- A process that it forked may hold its connection open.
    if now >= rec.renewed + 2000 or not connected(rec.owner) then take(rec) else later(rec, 50) end
  elseif judging and dead(rec) then
    take(rec)
  else
    later(rec, math.min(500, LEASE / 10))
  end
end

local due = call('ZRANGEBYSCORE', DUE, '-inf', now, 'LIMIT', 0, args.batch)
for _, tag in ipairs(due) do
  local rec = load(tag)
  if rec and due_of(rec) <= now then
    visit(rec)
  elseif rec and due_of(rec) < NEVER then
    later(rec, due_of(rec) - now)
  else
    call('ZREM', DUE, tag)
  end
end

local more = #due == args.batch
local sweep = not more and call('HSCAN', PREFIX .. 'sweeps', 0, 'COUNT', 100)[2] or {}
if sweep[1] then
  local members = PREFIX .. 'm:' .. sweep[1]
  local page = call('SSCAN', members, sweep[2], 'COUNT', args.batch)
  for _, tag in ipairs(page[2]) do
    local rec = load(tag)
    if not rec then
      call('SREM', members, tag)
    elseif rec.state == 'queued' and not rec.lease then
      visit(rec)
    end
  end
  if page[1] == '0' then
    call('HDEL', PREFIX .. 'sweeps', sweep[1])
  else
    call('HSET', PREFIX .. 'sweeps', sweep[1], page[1])
  end
  more = true
end
return reply({records = taken[1] and taken or nil, more = more})
