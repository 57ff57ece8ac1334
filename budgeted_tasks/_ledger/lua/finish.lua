-- End an attempt: decide the task's ending, or queue it again.
-- args: tag, attempt, ending (state "queued" for no ending), report, owner (who will settle; none
--       leaves it to a reaper), settled (nothing is left to settle), death, at (when it ended),
--       unheard (nobody wants the record of a settled ending),
--       unused (the attempt never ran, and may never have been admitted).
-- Reply: verdict ("done", "lost" or "missing") and the record.
local rec, ending = load(args.tag), args.ending
local ended = math.min(args.at or now, now)

-- Remember how long the run took, for needs="auto". A run that was cut short says only that the
-- task takes longer than that, so it may raise an estimate but not found one: under overload, most
-- are cut very short.
local function learn()
  local key, took = PREFIX .. 'd:' .. rec.name, ended - rec.began
  local history = get(key) or {admitted = now}
  local completed = ending.state == 'completed'
  if not completed and not (ending.state == 'timed_out' and took > (history.needs or NEVER)) then
    return
  end
  local disproved = rec.probe and completed and now <= deadline_of(rec)
  local runs = not disproved and history.runs or {}
  runs[#runs + 1] = took
  if #runs > 30 then table.remove(runs, 1) end
  local sorted = {unpack(runs)}
  table.sort(sorted)
  history.runs, history.needs = runs, #runs >= 10 and sorted[math.ceil(#runs * 0.9)] + 2 or nil
  call('SET', key, cjson.encode(history), 'PX', DAY)
end

if not rec or unheard_of(rec, args.attempt) or (args.unused and rec.attempt ~= args.attempt) then
  return reply({verdict = 'missing'})
elseif rec.attempt ~= args.attempt or rec.source then
  if not rec.source then rec.late = ending.late or ending.state end
  save(rec)
  return reply({verdict = 'lost', record = rec})
elseif rec.state ~= 'running' then  -- This very call, repeated after a lost reply.
  return reply({verdict = 'done', record = rec})
end

if ending.state == 'lost' then  -- It took itself for lost, and a failover has given it back.
  ending = {state = rec.resumable and 'queued' or 'unknown', resend = true}
end
if rec.began then learn() end
rec.report, rec.began, rec.probe, rec.note = args.report or rec.report, nil, nil, nil
local left = rec.stand_in and load(rec.stand_in)
local handed_on = not rec.called or rec.unsent  -- To its own retry or replacement.
if left and not handed_on and (ending.state ~= 'completed' or ending.cause == 'cut') then
  give_up(left, ending.cause == 'traced' and 'traced' or nil)
  save(left)
elseif left then
  remove(left)
end
rec.stale, rec.stand_in = nil, nil
-- A stop or a death ends the attempt's own retry with it, but not a caller's new send.
local sent_again = rec.gen > rec.ran and (rec.called or not args.death)
if ending.state == 'queued' or (sent_again and (rec.called or not ending.stops)) then
  if rec.called then
    rec.since, rec.next_since, rec.called, rec.stale = rec.next_since or rec.since, nil, nil, true
    forget_progress(rec, rec.ran)
  end
  if args.death and not sent_again then
    rec.deaths = (rec.deaths or 0) + 1
    -- A retry that the dead attempt recorded may never have reached the broker.
    if rec.parked ~= rec.gen then rec.gen, rec.unsent = rec.ran, nil end
  end
  local resend = (ending.resend and not sent_again) or rec.parked == rec.gen
  release(rec)
  rec.state, rec.parked, rec.doom, rec.drain, rec.ran = 'queued', nil, nil, nil, nil
  local refused = not rec.unsent and not rec.plain and refusal(rec)
  if refused then
    decide(rec, refused, args.owner)
  elseif resend then
    rec.resend = true
    hold(rec, args.owner)
  end
else
  rec.plain, rec.unsent = nil, nil
  decide(rec, ending, args.owner)
  rec.ended = math.max(ended, rec.started)
  if args.settled then release(rec) end
end
save(rec)
rec.doubts = doubts_of(rec)
return reply({verdict = 'done', record = (rec.lease or not args.unheard) and rec or nil})
