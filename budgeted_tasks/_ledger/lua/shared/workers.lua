-- Whether a worker is alive. A node counts only its own subscribers. So a worker listens on the first
-- partition's node, and holds a silent subscription on those of the others.
local function connected(worker)
  return call('PUBSUB', 'NUMSUB', CHANNEL .. worker .. ((PARTITION or 0) > 0 and ':alive' or ''))[2] > 0
end

-- Stalled is not dead: a lapsed lease counts only with the connection gone, or after six leases.
local function is_dead(worker)
  local lapses = tonumber(call('ZSCORE', PREFIX .. 'workers', worker)) or 0
  return lapses <= now and (now >= lapses + 5 * LEASE or not connected(worker))
end

-- `apps` has, for each identity, when one of its workers was last here.
local function show_up()
  call('ZADD', PREFIX .. 'apps', now, args.app or '')
  outlast(PREFIX .. 'apps', DAY)
end

-- Workers call this several times a lease. After a silence, Redis may have been out of reach, and
-- nobody is judged until all have had a full lease in which to renew.
local function is_too_soon_to_judge()
  local pulse = get(PREFIX .. 'pulse') or {at = 0}
  if now - pulse.at > LEASE / 3 then pulse.calm = now + LEASE end
  pulse.at, pulse.first = now, pulse.first or now
  call('SET', PREFIX .. 'pulse', cjson.encode(pulse), 'PX', DAY)
  return now < pulse.calm
end
