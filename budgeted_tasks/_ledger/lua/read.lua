-- Read records for their statuses: those of the given tags, or one page of an index.
-- args: tags; or index, also (indexes that must hold them too), after (the last page's `last`).
-- Reply: records, with `flag`, `doubts` and `abandoned` added; for an index, last and more.
local PAGE, SPAN = 100, 1000
local pulse = get(PREFIX .. 'pulse')
local unwatched = not pulse or now - pulse.at > LEASE / 3 or now < pulse.calm
local found, tags, last, more = {}, args.tags or {}, args.after, false

if args.index then
  local key, span, first = PREFIX .. 'i:' .. args.index, args.also and SPAN or PAGE, 0
  if last then
    -- The last entry may have left the index since. Standing in for it gives its rank.
    local gone = call('ZADD', key, 'NX', last.created, last.tag) == 1
    first = call('ZREVRANK', key, last.tag) + (gone and 0 or 1)
    if gone then call('ZREM', key, last.tag) end
  end
  local page = call('ZREVRANGE', key, first, first + span - 1, 'WITHSCORES')
  more = #page == 2 * span
  for i = 1, #page, 2 do
    local wanted = true
    for _, other in ipairs(args.also or {}) do
      wanted = wanted and call('ZSCORE', PREFIX .. 'i:' .. other, page[i])
    end
    tags[#tags + 1], last = wanted and page[i] or nil, {tag = page[i], created = page[i + 1]}
    if #tags == PAGE then
      more = true
      break
    end
  end
end

for _, tag in ipairs(tags) do
  local rec = get(PREFIX .. 't:' .. tag)
  if rec and (not rec.plain or rec.attempts or rec.unsent or final(rec)) then
    rec.flag, rec.doubts = not final(rec) and flag_of(rec) or nil, doubts_of(rec)
    rec.abandoned = rec.state == 'running' and unwatched and rec.owner and dead(rec) or nil
    found[#found + 1] = rec
  elseif not rec and not args.index then
    local counts = call('HGETALL', PREFIX .. 'c:' .. tag)
    if counts[1] then
      local chain = call('GET', PREFIX .. 'a:' .. tag) or tag
      local flag = flag_of({tag = tag, scopes = 'c' .. chain})
      found[#found + 1] = {tag = tag, counts = counts, flag = flag}
    end
  end
end
return reply({records = found[1] and found or nil, last = last, more = more})
