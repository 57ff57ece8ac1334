-- A job's record is at `o:TAG`, in the partition of that tag. What its tasks add up to is at `c:TAG`
-- and `p:TAG`, in each partition that has some of them.
local JOBS = PREFIX .. 'jobs'  -- When a reaper is next to ask whether each record is still needed.

local function indexes_of_job(job)
  local keys = {PREFIX .. 'i:jobs', job.name and PREFIX .. 'i:jobs:name:' .. job.name}
  for name, value in pairs(job.labels or {}) do
    keys[#keys + 1] = PREFIX .. 'i:jobs:label:' .. name .. '=' .. value
  end
  return keys
end

-- The record expires by itself only if no reaper comes to look at it.
local function save_job(job, due)
  local deadline = job.deadline and shared_deadline(job) or 0
  local ttl = math.max(due, job.lease or 0, deadline, now) - now + FLAG_RETENTION
  call('SET', PREFIX .. 'o:' .. job.tag, cjson.encode(job), 'PX', ttl)
  call('ZADD', JOBS, due, job.tag)
  outlast(JOBS, ttl)
  for _, key in ipairs(indexes_of_job(job)) do
    call('ZADD', key, job.order, job.tag)
    outlast(key, ttl)
  end
end

-- Whether this partition still needs what any has under that tag: see `LEFTOVERS`. A cancel or an
-- extension may be meant for tasks that a plain one has yet to send.
local function is_used_here(tag)
  local keys = {}
  for i, kind in ipairs({'s:', 'm:', 'f:', 'x:', 'i:in:', 'i:plain:'}) do keys[i] = PREFIX .. kind .. tag end
  if call('EXISTS', unpack(keys)) > 0 then return true end
  local job = is_here(tag) and get(PREFIX .. 'o:' .. tag)
  return job and (job.lease or 0) > now or false
end

-- The first cancel since anything in the job was last resumed, or else an earlier one as `resumed`.
local function cancel_of_job(job)
  local newer = job.resumed
    and cancel_of({tag = job.tag, scopes = job.scopes, outer = job.outer, since = job.resumed})
  local cancel = newer or cancel_of(job)
  if cancel then cancel.resumed = job.resumed and not newer or nil end
  return cancel
end

-- A job's record as a reply gives it, if this partition has one.
local function shown_job(tag)
  local job = get(PREFIX .. 'o:' .. tag)
  if not job then return nil end
  job.cancel, job.lapsed = cancel_of_job(job), job.lease and job.lease <= now or nil
  return with_extensions(job, job)
end
