-- Delete a batch of the oldest finished rows if there are too many, or memory is short. It starts by
-- deleting, since a full Redis lets such a script go on.
-- args: most (how many may be kept; none for no limit), batch, neighbours (how many partitions
--       share this server's memory), unlisted (take the rows that have no status instead).
-- Reply: more (ask again at once), soon (there is a limit that the next moments could reach), jobs
--        (whose records are due for a look, or whose last row here has gone), unlisted (there are
--        too many of those), leftovers (likewise, and these are the oldest).
local ROW_BYTES, INDEX = 1024, args.unlisted and UNLISTED or PREFIX .. 'i:all'
local CURSOR = PREFIX .. (args.unlisted and 'shed:unlisted' or 'shed')
local cursor = get(CURSOR)
call('DEL', CURSOR)
-- It goes back now and then, for the rows that were live when it passed.
if not cursor or now > cursor.began + 60 * LEASE then cursor = {began = now, after = '-inf'} end

local limit, used, evicts = memory()
look_after_effects(evicts)
local most = math.min(args.most or NEVER, limit / 4 / ROW_BYTES / args.neighbours)
local queued, running = PREFIX .. 'i:state:queued', PREFIX .. 'i:state:running'
-- A server that evicts is always nearly full. Any other is about to refuse writes.
local overfull = evicts and 0 or (used - 0.8 * limit) / ROW_BYTES
-- A page may have to ask all the other partitions, so there it waits until it can be full.
local least = math.max(PARTITION and math.min(args.batch, most) or 1, 1)

local function too_many(count, allowed)
  return math.max(count - allowed, math.min(count, overfull))
end

call('ZREMRANGEBYSCORE', UNLISTED, '-inf', now)
local finished = call('ZCARD', PREFIX .. 'i:all') - call('ZCARD', queued) - call('ZCARD', running)
local unlisted = too_many(call('ZCARD', UNLISTED), most / 4)
local excess = args.unlisted and unlisted or too_many(finished, most)

local function row_of(name)
  return find(string.sub(name, 1, 12), string.sub(name, 13))
end

-- Until its worker has been heard from again, that may die with the message unacknowledged. Only
-- the row would then keep the task from running twice. An attempt's id starts with its worker's.
local function may_come_back(row)
  if not row.attempt or now > row.outcome.at + 12 * LEASE then return false end
  if (row.attempts or 0) > 1 then return true end  -- An earlier attempt may only be cut off.
  local lapses = tonumber(call('ZSCORE', PREFIX .. 'workers', string.sub(row.attempt.id, 1, 12)))
  return not lapses or lapses - LEASE < row.outcome.at + 250
end

local function is_live(chain)
  local last = peek(chain, '')
  return (last and not last.outcome) or has_live_members(chain)
end

-- Whether its id still cancels others: its chain, or its subtasks.
local function leads_to_live_rows(row)
  if not row.chain then return call('EXISTS', PREFIX .. 'm:' .. row.tag) == 1 end
  return is_live(row.chain)
end

-- Another ending in its workflow would give a step with no row a new one.
local function may_be_ended_again(row)
  local depth = 0
  for kind, tag in frames((row.outcome.source or row.try == 0) and row.scopes) do
    depth = depth + 1
    if depth > (row.outer or 0) and kind == 'c' then return is_live(tag) end
  end
end

-- With no row, a step that has ended would run or end again if the task before it sent it after all.
-- That may be a plain task, which nothing stops, or one that was only taken for dead.
local function may_yet_be_sent(row)
  local source = row.try == 0 and row.outcome.source
  local first = source and peek(source, row.send) or row
  if not first.outcome or first.outcome.source then return false end
  return first.origin or (first ~= row and may_be_resumed(first))
end

local function is_needed(row)
  -- A worker that is cut off may still hold the message from before a resume, and would run it.
  if row.resumed and now < row.resumed + DAY / 24 then return true end
  return row.phase ~= 'done' or row.undelivered or row.next or row.outcome.state == 'needs_review'
    or may_be_resumed(row) or leads_to_live_rows(row) or may_be_ended_again(row)
    or may_yet_be_sent(row)
end

local page = excess >= least and call('ZRANGEBYSCORE', INDEX, cursor.after, '+inf', 'WITHSCORES', 'LIMIT', 0, args.batch)
local more = page and #page == 2 * args.batch
for i = 1, PARTITION and page and #page or 0, 2 do
  local row = row_of(page[i])
  if row then is_needed(row) end
end
if asks then
  call('SET', CURSOR, cjson.encode(cursor), 'PX', DAY)
  return reply({asks = asks})
end
local jobs = call('ZRANGEBYSCORE', JOBS, '-inf', now, 'LIMIT', 0, args.batch)
local more_jobs = #jobs == args.batch
for i = 1, page and #page or 0, 2 do
  local row = not call('ZSCORE', queued, page[i]) and row_of(page[i])
  if row == nil then
    call('ZREM', INDEX, page[i])
    excess = excess - 1
  elseif row and not is_needed(row) then
    if may_come_back(row) and now < row.outcome.at + 1000 then  -- So are most of those after it.
      more = false
      break
    elseif not may_come_back(row) then
      by_name(row, filed[row])
      for_resume(row, filed[row])
      -- Its group, its block and its job go on counting it.
      filed[row].scopes, filed[row].job, filed[row].plain_in = nil, nil, nil
      remove(row)
      if (row.outcome.source or row.try == 0) and not row.aside then  -- No other ending must end it again.
        call('SET', PREFIX .. 'a:' .. row.tag, row.tag, 'PX', 12 * LEASE)
      end
      if row.job and call('EXISTS', PREFIX .. 'i:in:' .. row.job) == 0 then jobs[#jobs + 1] = row.job end
      excess = excess - 1
    end
  end
  cursor.after = (page[i + 1] == page[2] and i == #page - 1 and '(' or '') .. page[i + 1]
  if excess < 1 then break end
end
if not page or #page == 2 * args.batch then call('SET', CURSOR, cjson.encode(cursor), 'PX', DAY) end
more = more and excess >= 1
if args.unlisted then return reply({more = more}) end

-- Returns how many entries it has looked at. An index whose rows go on is looked at ever less often.
local function prune(name)
  local key, dropped = PREFIX .. 'i:' .. name, false
  local tags = call('ZRANGE', key, 0, args.batch - 1)
  for _, tag in ipairs(tags) do
    dropped = has_expired(tag) and call('ZREM', key, tag) or dropped
  end
  local newest = call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
  if not newest then
    call('ZREM', LINGERING, name)
  elseif not (dropped and #tags == args.batch) then
    call('ZADD', LINGERING, now + math.max(RETENTION, LEASE, (now - newest) / 2), name)
  end
  return #tags + 1
end

local work = 5 * args.batch
for _, name in ipairs(call('ZRANGEBYSCORE', LINGERING, '-inf', now, 'LIMIT', 0, args.batch)) do
  work = work - prune(name)
  if work <= 0 then break end
end
more = more or call('ZRANGEBYSCORE', LINGERING, '-inf', now, 'LIMIT', 0, 1)[1] ~= nil

call('ZREMRANGEBYSCORE', LEFTOVERS, '-inf', now - FLAG_RETENTION)
local count = call('ZCARD', LEFTOVERS)
local spare = math.floor(math.min(too_many(count, most), args.batch))
local leftovers = spare >= least and call('ZRANGEBYSCORE', LEFTOVERS, '-inf', now, 'LIMIT', 0, spare) or {}
if #leftovers < least then leftovers = {} end
-- Those that prove to be in use stay. All workers together look at 500 of them a second at most.
local again = now + math.max(LEASE, 2 * count * (PARTITIONS or 1))
for _, name in ipairs(leftovers) do call('ZADD', LEFTOVERS, again, name) end
return reply({more = more or more_jobs or #leftovers == args.batch, jobs = unless_empty(jobs),
              unlisted = unlisted >= least or nil, leftovers = unless_empty(leftovers),
              soon = limit < NEVER or math.max(finished, count) > most / 2})
