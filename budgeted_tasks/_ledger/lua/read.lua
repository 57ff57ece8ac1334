-- Read records for their statuses: those of the given tags, or one page of an index.
-- args: tags; or index, before (a time), skip (entries already seen at that time), count.
-- Reply: records, with `flag`, `doubts` and `abandoned` added; for an index also where to go on.
local pulse = get(PREFIX .. 'pulse')
local unwatched = not pulse or now - pulse.at > LEASE / 3 or now < pulse.calm
local found, tags, before, skip = {}, args.tags or {}, args.before, args.skip or 0

if args.index then
  local page = call('ZREVRANGEBYSCORE', PREFIX .. 'i:' .. args.index, before or '+inf', '-inf',
                    'WITHSCORES', 'LIMIT', skip, args.count)
  for i = 1, #page, 2 do
    local created = tonumber(page[i + 1])
    tags[#tags + 1], skip, before = page[i], created == before and skip + 1 or 1, created
  end
end

for _, tag in ipairs(tags) do
  local rec = get(PREFIX .. 't:' .. tag)
  if rec and (not rec.plain or rec.unsent or final(rec)) then
    rec.flag, rec.doubts = not final(rec) and flag_of(rec) or nil, doubts_of(rec)
    rec.abandoned = rec.state == 'running' and unwatched and rec.owner and dead(rec) or nil
    found[#found + 1] = rec
  elseif not rec and not args.index then
    local counts = call('HGETALL', PREFIX .. 'c:' .. tag)
    if counts[1] then
      local chain = call('GET', PREFIX .. 'a:' .. tag) or tag
      found[#found + 1] = {tag = tag, counts = counts, flag = flag_of({tag = tag, scopes = 'c' .. chain})}
    end
  end
end
return reply({records = found[1] and found or nil, before = before, skip = skip,
              more = #tags == args.count})
