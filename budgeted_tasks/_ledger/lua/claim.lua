-- Give their ids to the rows of a send that publish.lua has put aside, now that the broker has it.
-- args: send, tags, cleared (an earlier reply's `clear`, once the caller has deleted those
--       results), outwaited (of an earlier reply's `wait`, those that have had their time), group
--       (sent again).
-- Reply: by tag, how its id stands: wait (ask again in a moment); clear (delete its result and ask
--        again). And ended (rows that got their id and may not start).
local counts_afresh = args.group and call('HGET', PREFIX .. 'c:' .. args.group, 'send') ~= args.send
  and not has_live_members(args.group)
for _, tag in ipairs(PARTITION and args.tags or {}) do
  local old = load(tag)
  if old and old.outcome and old.outcome.source then peek(old.outcome.source, old.send) end
end
if asks then return reply({asks = asks}) end

if counts_afresh then
  local key = PREFIX .. 'c:' .. args.group
  call('DEL', key)
  call('HSET', key, 'send', args.send, 'since', now)
  outlast(key, FLAG_RETENTION)
end

-- If this has changed since the caller deleted a result, another may have been stored.
local function standing(tag)
  local old = load(tag)
  if not old then return '' end
  -- Whoever settles an ending stores it again, also for the steps that took it.
  local source = old.outcome and old.outcome.source and peek(old.outcome.source, old.send) or old
  return table.concat({old.send, old.phase, old.attempts or 0, source.phase, source.holder or ''}, ' ')
end

local wait, clear, ended = {}, {}, {}
for _, tag in ipairs(args.tags) do
  local row = find(tag, args.send)
  if row and row.aside and not row.outcome then
    local cleared = args.cleared and args.cleared[tag] == standing(tag)
    local verdict = claim(row, cleared, cleared)
    local old = load(tag)
    if verdict == 'wait' and args.outwaited[tag] == standing(tag) then
      verdict = old.next == row.send and 'behind' or 'clear'
    end
    if verdict == 'wait' then wait[tag] = standing(tag) end
    if verdict == 'clear' then clear[tag] = standing(tag) end
    if row.outcome then
      row.due = now + 2000  -- The caller stores the ending first.
      save(row)
      ended[#ended + 1] = shown(row)
    end
  end
end
return reply({wait = next(wait) and wait, clear = next(clear) and clear, ended = unless_empty(ended)})
