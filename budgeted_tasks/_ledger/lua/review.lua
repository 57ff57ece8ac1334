-- Record a person's word on an effect in doubt.
-- args: tag, key (as the status shows it, or without its scope), value (none: it did not happen), by.
-- Reply: verdict ("done", "busy", "happened", "ambiguous" or "missing"), doubts.
local rec, doubts = load(args.tag), PREFIX .. 'u:' .. args.tag
if not rec then return reply({verdict = 'missing'}) end

local entries, exact, unscoped = call('HGETALL', doubts), {}, {}
for i = 1, #entries, 2 do
  local token, shown = entries[i], entries[i + 1]
  local effect = string.sub(shown, -#args.key) == args.key and get(PREFIX .. 'e:' .. token)
  if effect and effect.state == 'intended' and (shown == args.key or effect.key == args.key) then
    table.insert(shown == args.key and exact or unscoped, {token, shown, effect})
  end
end
local found = exact[1] or (#unscoped == 1 and unscoped[1])
if not found then
  return reply({verdict = unscoped[1] and 'ambiguous' or 'missing', doubts = doubts_of(rec)})
end
local token, shown, effect = unpack(found)
if in_hand(effect) then return reply({verdict = 'busy'}) end
if effect.happened and not args.value then return reply({verdict = 'happened'}) end

effect = {v = VERSION, state = args.value and 'done' or 'absent', value = args.value, by = args.by, at = now}
call('SET', PREFIX .. 'e:' .. token, cjson.encode(effect), 'PX', REVIEW_RETENTION)
call('HDEL', doubts, token)
rec.reviews = rec.reviews or {}
table.insert(rec.reviews, {key = shown, happened = args.value ~= nil, by = args.by, at = now})
if #rec.reviews > 20 then table.remove(rec.reviews, 1) end
save(rec)
return reply({verdict = 'done'})
