-- Record a person's word on an effect in doubt.
-- args: tag, key (as the status shows it, or without its scope), value (none: it did not happen), by.
-- Reply: verdict ("done", "busy" or "missing"), doubts.
local rec, doubts = load(args.tag), PREFIX .. 'u:' .. args.tag
local entries, exact, unscoped = rec and call('HGETALL', doubts) or {}, nil, {}
for i = 1, #entries, 2 do
  if entries[i + 1] == args.key then exact = i end
  if string.match(entries[i + 1], '^.-/(.*)$') == args.key then unscoped[#unscoped + 1] = i end
end
local found = exact or (#unscoped == 1 and unscoped[1])
local effect = found and get(PREFIX .. 'e:' .. entries[found])
if not effect or effect.state ~= 'intended' then
  return reply({verdict = 'missing', doubts = rec and doubts_of(rec)})
end
if in_hand(effect) then return reply({verdict = 'busy'}) end

effect = {v = VERSION, state = args.value and 'done' or 'absent', value = args.value, by = args.by, at = now}
call('SET', PREFIX .. 'e:' .. entries[found], cjson.encode(effect), 'PX', REVIEW_RETENTION)
call('HDEL', doubts, entries[found])
rec.reviews = rec.reviews or {}
table.insert(rec.reviews, {key = entries[found + 1], happened = args.value ~= nil, by = args.by, at = now})
if #rec.reviews > 20 then table.remove(rec.reviews, 1) end
save(rec)
return reply({verdict = 'done'})
