-- Start an attempt, unless something forbids it.
-- args: tag, send, try, attempt, worker, app, host, budget, needs, learns, redelivers, resumable,
--       survives (a death is retried), note, arguments (names those that its progress holds for),
--       running (the attempt is under way already, so nothing can refuse it), impatient (it has
--       waited for its sender's claim), screen (only refuse it or not; start nothing), revoked
--       (the worker remembers a revoke of it), clock (its host's time).
-- Reply: verdict, and what a run needs. "run"; "refuse" or "drop" (it will not run); "missing" (it
--        has no row); "soon" (an earlier try or send has the id, or a dead attempt that counts on
--        this message, or a resume has sent it ahead); "busy" or "dying" (this very try has an
--        attempt); "forgotten" (the revoke has no flag). With "refuse" or "drop", kept = "large" asks for the message: see park.lua.
local row = find(args.tag, args.send, args.try)
if not row then return reply({verdict = 'missing'}) end
local try = args.try or row.try
if not answers_for(row.route) then share('r:' .. row.route .. (args.app or ''), 1, 30 * DAY) end

local function run()
  local doubts = doubts_of(row, NEVER)
  return reply({verdict = 'run', send = row.send, try = row.ran, deadline = row.deadline,
                moved = moved_deadline(row), own = row.own, kept = row.kept, follows = row.follows,
                superseded = row.next and true, doubts = doubts, asks = asks})
end

-- The message of an ended row has arrived. It stays `undelivered` while its hooks wait for it.
local function discard(verdict)
  local is_kept = row.kept ~= 'large' and (not row.kept or call('EXISTS', message_key(row)) == 1)
  local wanted = not is_kept and row.phase == 'settling' or nil
  row.undelivered = wanted
  save(row)
  return reply({verdict = verdict, kept = wanted and row.kept})
end

if args.attempt then revive(row, args.attempt, args.worker) end
if args.attempt and is_run_by(row, args.attempt) then
  -- The reply to its start was lost. Its body has waited, and may have been stopped meanwhile.
  -- That wait is no part of its own budget.
  if row.attempt.budget and not args.running then row.own = now + row.attempt.budget + (row.more or 0) end
  local refused = not args.running and refusal(row)
  if refused then
    row.attempts = row.attempts > 1 and row.attempts - 1 or nil
    row.started = row.attempts and not row.follows and row.started or nil
    conclude(row, refused)
    return discard('refuse')
  end
  save(row)
  return run()
elseif try == row.expects then
  return reply({verdict = 'soon'})
elseif row.outcome then
  if row.undelivered and try >= row.try then return discard('drop') end
  -- A step that was sent in an outage, and stopped since. A resume will need this message.
  local is_wanted = row.try == 0 and row.keeps and not (row.handed or row.attempts or args.impatient)
  return reply({verdict = is_wanted and 'missing' or 'drop'})
elseif is_under_way(row) and try == row.ran then
  -- Even if it has sent a retry: a death undoes that, and then this copy is needed.
  local death = row.attempt.death
  if death and death.redelivers then return reply({verdict = 'soon'}) end
  return reply({verdict = row.phase == 'orphaned' and 'dying' or 'busy'})
elseif try < row.try or (row.try == 0 and args.try and try <= (row.ran or 0)) then
  return reply({verdict = 'drop'})
elseif try > row.try or row.try == 0 then
  return reply({verdict = 'missing'})
elseif row.aside and not (args.impatient and claim(row, true) == 'taken') then
  return reply({verdict = 'soon'})
elseif row.outcome then  -- It was judged just now, as it got its id.
  return discard('refuse')
elseif is_under_way(row) then
  return reply({verdict = 'soon'})
end

row.kind, row.eta = args.resumable and 'resumable' or nil, nil
local budget = not row.own and args.budget or nil
if budget then row.own = now + budget + (row.more or 0) end
local deadline = deadline_of(row)
local learnt = args.learns and not args.running
  and consult_history('admit', {name = row.name, deadline = deadline < NEVER and deadline or nil}) or {}
if asks then return reply({asks = asks}) end
local refused = not args.running and refusal(row, learnt.needs or args.needs)
if args.screen and not refused then
  return reply({verdict = args.revoked and not row.since and 'forgotten' or 'run'})
elseif not refused and row.amnesia and args.resumable and not args.running then
  refused = {state = 'needs_review', cause = 'amnesia'}
end
row.worker = args.host
if refused then
  conclude(row, refused)  -- A reaper settles it. Under overload, the pool has no time to spare.
  return discard('refuse')
end

-- Cursors and steps were made for one call's arguments. Under others they would skip work.
if args.resumable and row.progress ~= (args.arguments or 0) then
  if not args.running then call('DEL', PREFIX .. 'j:' .. row.tag) end
  row.progress, row.confirmed = args.arguments or 0, nil
end
if args.resumable and not row.first then
  row.first = (row.since or row.attempts or row.amnesia) and 0 or now
end
row.attempt = {id = args.attempt, redelivers = args.redelivers, survives = args.survives, budget = budget,
               note = args.note, began = args.learns and now, probe = learnt.probe, knows = row.next and true,
               offset = offset_of(args.clock)}
row.ran, row.started, row.attempts = try, row.started or now, (row.attempts or 0) + 1
if row.replaced then row.replaced.started = row.replaced.started or now end
row.copy, row.expires = nil, nil
move(row, 'running', args.worker)
renew(args.worker)
save(row)
return run()
