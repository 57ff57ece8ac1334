-- Record an effect's intent or its outcome.
-- args: op, effect (its token), key, shown (the key with its scope), tag (the task's; none outside
--       a worker), attempt, call (names one try at the effect), value.
-- op: "intend"; then "done" with the result, "absent" if it did not happen, "unstored" if it
--     happened but its result cannot be kept, or "doubt".
-- Reply: verdict. To "intend": "new"; "done", with value; "doubt" or "unstored" (the caller now has
--        the effect in hand, and must verify it); "busy" (a live attempt is at it); "lost";
--        "missing". To an outcome: "done" if the effect is now known to be, else "noted".
local key = PREFIX .. 'e:' .. args.effect
local effect, rec = get(key) or {}, args.tag and load(args.tag)
local doubts = args.tag and PREFIX .. 'u:' .. args.tag

local function write(value)
  value.v, value.at = VERSION, now
  if value.state == 'intended' then
    value.key, value.happened = args.key, value.happened or effect.happened
  end
  call('SET', key, cjson.encode(value), 'PX', REVIEW_RETENTION)
  if doubts and value.state == 'intended' then
    call('HSET', doubts, args.effect, args.shown)
    call('PEXPIRE', doubts, REVIEW_RETENTION)
  elseif doubts then
    call('HDEL', doubts, args.effect)
  end
end

if args.op == 'intend' then
  if args.tag and (not rec or rec.amnesia) then return reply({verdict = 'missing'}) end
  if rec and (rec.state ~= 'running' or rec.attempt ~= args.attempt) then
    return reply({verdict = 'lost'})
  end
end
if effect.state == 'done' then return reply({verdict = 'done', value = effect.value}) end

if args.op == 'intend' then
  -- A call repeated after a lost reply gets the first one's answer.
  if effect.call == args.call then return reply({verdict = effect.verdict}) end
  if effect.attempt ~= args.attempt and in_hand(effect) then return reply({verdict = 'busy'}) end
  local verdict = effect.state ~= 'intended' and 'new' or effect.happened and 'unstored' or 'doubt'
  write({state = 'intended', task = args.tag, attempt = args.attempt, call = args.call,
         verdict = verdict})
  return reply({verdict = verdict})
end

-- That it happened is a fact, and one that can prevent a repeat, so it counts even from an attempt
-- that has lost its lease. The other outcomes hold only while nobody else has touched the effect.
if args.op == 'done' then
  write({state = 'done', value = args.value})
  if rec and rec.deaths and rec.attempt == args.attempt then
    rec.deaths = nil
    save(rec)
  end
  return reply({verdict = 'done'})
elseif args.op == 'unstored' then
  write({state = 'intended', happened = true})
elseif effect.call == args.call then
  write({state = args.op == 'absent' and 'absent' or 'intended'})
elseif args.op == 'doubt' and effect.state ~= 'intended' then
  write({state = 'intended'})  -- It may have happened since it was found absent.
end
return reply({verdict = 'noted'})
