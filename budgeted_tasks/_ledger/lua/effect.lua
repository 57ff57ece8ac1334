-- Record an effect's intent or its outcome.
-- args: op, effect (its tag), key, tag (the task's; none outside a worker), attempt, call (names
--       one call of `effect`), value.
-- op: "intend"; then "done" with the result, "absent" if it did not happen, or "doubt".
-- Reply: verdict. To "intend": "new", "done" (with value), "doubt" (the caller now has the effect,
-- and must verify it), "busy" (a live attempt is at it), "lost" or "missing".
local key = PREFIX .. 'e:' .. args.effect
local effect, rec = get(key), args.tag and load(args.tag)
local doubts = args.tag and PREFIX .. 'u:' .. args.tag

local function write(value)
  value.v, value.at = VERSION, now
  call('SET', key, cjson.encode(value), 'PX', REVIEW_RETENTION)
  if doubts and value.state == 'intended' then
    call('HSET', doubts, args.effect, args.key)
    call('PEXPIRE', doubts, REVIEW_RETENTION)
  elseif doubts then
    call('HDEL', doubts, args.effect)
  end
end

if args.op == 'intend' then
  if args.tag and not rec then return reply({verdict = 'missing'}) end
  if rec and (rec.state ~= 'running' or rec.attempt ~= args.attempt) then
    return reply({verdict = 'lost'})
  end
  if effect and effect.state == 'done' then
    return reply({verdict = 'done', value = effect.value})
  end
  local open = effect and effect.state == 'intended'
  if open and effect.attempt ~= args.attempt and in_hand(effect) then return reply({verdict = 'busy'}) end
  -- A call repeated after a lost reply gets the first one's answer.
  local verdict = open and (effect.call == args.call and effect.verdict or 'doubt') or 'new'
  write({state = 'intended', task = args.tag, attempt = args.attempt, call = args.call, verdict = verdict})
  return reply({verdict = verdict})
end

-- An outcome is a fact, so it counts even from an attempt that has lost its lease, unless another
-- has taken the effect in hand since.
if effect and effect.call ~= args.call then
  return reply({verdict = effect.state == 'intended' and 'lost' or 'done'})
end
if args.op == 'doubt' then
  write({state = 'intended', task = args.tag})
else
  write({state = args.op, value = args.value})
end
if rec and rec.deaths and args.op == 'done' then
  rec.deaths = nil
  save(rec)
end
return reply({verdict = 'done'})
