-- Read rows for their statuses: those of the given tags, one send's, or one page of an index.
-- args: tags, send, watch (announce their next change, if it comes within this time);
--       or indexes (that must all hold them), oldest (first), and from the last page: index, before,
--       seen (the tags at that very time).
-- Reply: found (rows, with their cancel, their effects in doubt, and whether they are `abandoned`:
--        their worker is dead, and no other is left to say so); scopes (the counts of a group or a
--        block; a job's record, tally and oldest plain `step` that is yet to be sent); for an index,
--        `next`: what to ask for the next page.
local PAGE, SPAN = 100, 1000
local found, scopes, tags, next = {}, {}, args.tags or {}, nil

if args.indexes then
  local smallest, least = args.index, NEVER
  for _, name in ipairs(smallest and {} or args.indexes) do
    local size = call('ZCARD', PREFIX .. 'i:' .. name)
    if size < least then smallest, least = name, size end
  end
  local seen, span = {}, (args.indexes[2] and SPAN or PAGE) + #(args.seen or {})
  next = {index = smallest, before = args.before, seen = args.seen or {}}
  for _, tag in ipairs(next.seen) do seen[tag] = true end
  local range, from, to = 'ZREVRANGEBYSCORE', '+inf', '-inf'
  if args.oldest then range, from, to = 'ZRANGEBYSCORE', to, from end
  local page = call(range, PREFIX .. 'i:' .. smallest, args.before or from, to,
                    'WITHSCORES', 'LIMIT', 0, span)
  for i = 1, #page, 2 do
    local tag, wanted = page[i], not seen[page[i]]
    if page[i + 1] ~= next.before then next.before, next.seen = page[i + 1], {} end
    if wanted then table.insert(next.seen, tag) end
    for _, name in ipairs(args.indexes) do
      wanted = wanted and (name == smallest or call('ZSCORE', PREFIX .. 'i:' .. name, tag))
    end
    tags[#tags + 1] = wanted and tag or nil
    if #tags == PAGE then break end
  end
  if #tags < PAGE and #page < 2 * span then next = nil end
end

local function is_abandoned(row)
  if row.phase ~= 'running' and (row.phase ~= 'orphaned' or row.holder) then return nil end
  if row.due and row.route and now > row.due + LEASE / 3
      and call('ZSCORE', PREFIX .. 'agenda:' .. row.route, row.tag .. row.send) then
    return true  -- Only another app has workers.
  end
  local pulse = get(PREFIX .. 'pulse')
  local unwatched = not pulse or now - pulse.at > LEASE / 3 or now < pulse.calm
  return unwatched and (not row.holder or is_dead(row.holder)) or nil
end

for _, tag in ipairs(tags) do
  if args.watch then mark_watched(tag, args.watch) end
  local row = find(tag, args.send or '')
  if row then
    found[#found + 1] = shown(row)
    found[#found].cancel = not row.outcome and cancel_of(row) or nil
    found[#found].abandoned = is_abandoned(row)
  elseif not args.indexes then
    local counts, job = call('HGETALL', PREFIX .. 'c:' .. tag), shown_job(tag)
    if counts[1] or job or PARTITION then
      local chain = call('GET', PREFIX .. 'a:' .. tag) or tag
      local since = tonumber(call('HGET', PREFIX .. 'c:' .. tag, 'since'))
      local step = call('ZRANGE', PREFIX .. 'i:plain:' .. tag, 0, 0)[1]
      step = step and load(step)
      scopes[#scopes + 1] = {tag = tag, counts = counts, job = job, step = step and {row = step},
                             tally = unless_empty(call('HGETALL', PREFIX .. 'p:' .. tag)),
                             has_rows = call('EXISTS', PREFIX .. 'i:in:' .. tag) == 1,
                             cancel = cancel_of({tag = tag, scopes = 'c' .. chain, since = since})}
    end
  end
end
return reply({found = unless_empty(found), scopes = unless_empty(scopes), next = next, asks = asks})
