-- Store a cancel as one flag, and tell those who run under it.
-- args: tags, reason, by, force, kill.
-- Reply: ours (the tags that the ledger answers for); decided (records of queued tasks).
local FEW = 32  -- A larger scope is swept by the reapers, so that this call stays short.
local ours, decided = {}, {}

local function cancel(tag)
  local rec = load(tag)
  local target = rec and rec.chain or call('GET', PREFIX .. 'a:' .. tag) or tag
  local key, members = PREFIX .. 'f:' .. target, PREFIX .. 'm:' .. target
  if rec and (not rec.plain or rec.unsent or final(rec)) then ours[#ours + 1] = tag end

  local old = get(key) or {}
  local flag = {at = now, reason = args.reason or old.reason, by = args.by,
                force = args.force and now or old.force, kill = args.kill or old.kill}
  local ttl = math.max(RETENTION, DAY, call('PTTL', members), call('PTTL', key),
                       call('PTTL', PREFIX .. 't:' .. target), call('PTTL', PREFIX .. 't:' .. tag))
  call('SET', key, cjson.encode(flag), 'PX', ttl)

  local push = cjson.encode({tag = target, flag = flag})
  local many = call('SCARD', members) > FEW
  local tags, runs = many and {} or call('SMEMBERS', members), false
  tags[#tags + 1] = target
  for _, member in ipairs(tags) do
    rec = load(member)
    if rec and rec.state == 'running' then
      runs = true
      call('PUBLISH', CHANNEL .. rec.owner, push)
    elseif rec and rec.state == 'queued' and answerable(rec) then
      local ending = refusal(rec)
      if ending then
        decide(rec, ending)
        save(rec)
        decided[#decided + 1] = rec
      end
    end
  end
  if many then
    call('HSET', PREFIX .. 'sweeps', target, '0')
    outlast(PREFIX .. 'sweeps', ttl)
  end
  -- Main processes climb the ladder's last rung, and records do not name them.
  if many or (runs and args.force) then call('PUBLISH', CHANNEL .. 'all', push) end
end

for _, tag in ipairs(args.tags) do cancel(tag) end
return reply({ours = ours[1] and ours or nil, decided = decided[1] and decided or nil})
