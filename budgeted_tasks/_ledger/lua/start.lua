-- Start an attempt, unless something forbids it.
-- args: tag, gen, reopens, attempt, owner, worker, budget, needs, learns, redelivers, resumable,
--       survives (a death is retried), note,
--       running (the attempt is under way already, so nothing can refuse it).
-- Reply: verdict ("run", "refuse", "busy", "drop" or "missing"), and what a run needs.
local rec = load(args.tag)
local gen = args.gen or (rec and rec.gen)

local function run()
  return reply({verdict = 'run', gen = rec.ran, deadline = rec.deadline, own = rec.own,
                kept = rec.kept, stale = rec.stale, doubts = doubts_of(rec, math.huge)})
end

-- What recent runs say that this task needs. When nothing has been let through for a while, one
-- task is, since only a run can show that the task has become fast again.
local function learnt()
  local key = PREFIX .. 'd:' .. rec.name
  local history = get(key)
  if not history or not history.needs then return nil end
  local fits = deadline_of(rec) >= now + history.needs
  if not fits and now - history.admitted < math.max(1000, 3 * history.needs) then
    return history.needs
  end
  rec.probe, history.admitted = not fits or nil, now
  call('SET', key, cjson.encode(history), 'PX', DAY)
end

if not rec then return reply({verdict = 'missing'}) end
if rec.state == 'running' and rec.attempt == args.attempt then return run() end
if final(rec) then
  if args.reopens and gen > rec.gen then return reply({verdict = 'missing'}) end
  if rec.undelivered and gen >= rec.gen then
    rec.undelivered = nil
    save(rec)
  end
  return reply({verdict = 'drop'})
end
if gen < rec.gen then return reply({verdict = 'drop'}) end
if gen > rec.gen or rec.unsent then return reply({verdict = 'missing'}) end
if rec.state == 'running' then return reply({verdict = 'busy', newer = gen > rec.ran}) end

rec.plain, rec.resumable, rec.eta = nil, args.resumable, nil
if args.budget and not rec.own then rec.own = now + args.budget end
local needs = args.learns and learnt() or args.needs
local ending = not args.running and refusal(rec, needs)
if not ending and rec.amnesia and rec.resumable and not args.running then
  ending = {state = 'needs_review', cause = 'amnesia'}
end
if ending then
  decide(rec, ending)  -- A reaper settles it. Under overload, the pool has no time to spare.
  rec.undelivered = rec.stale  -- Then the reaper asks the result backend first.
  rec.worker, rec.needs = args.worker, ending.cause == 'needs' and needs or nil
  save(rec)
  return reply({verdict = 'refuse'})
end

rec.state, rec.attempt, rec.ran, rec.worker = 'running', args.attempt, gen, args.worker
rec.queued, rec.started, rec.began = rec.queued or gen, rec.started or now, args.learns and now
rec.attempts, rec.redelivers, rec.note = (rec.attempts or 0) + 1, args.redelivers, args.note
rec.survives = args.survives
rec.resend, rec.parked, rec.doom, rec.drain, rec.expires, rec.called = nil, nil, nil, nil, nil, nil
hold(rec, args.owner)
save(rec)
return run()
