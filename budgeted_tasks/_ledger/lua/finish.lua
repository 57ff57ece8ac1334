-- An attempt tells how it ended.
-- args: tag, send, attempt, worker, ending (an outcome; or "queued" for another attempt; or "lost"
--       with `late`), at, report, holds (the caller will settle it, not a reaper), settled (nothing
--       is left to settle), unheard (nobody wants the row of a settled ending), knows (that
--       its id was sent again, so it has stored no result), result ({key, expires}; ARGV 5 is
--       the value, which is stored as the queue's Redis result backend would, if the ending counts).
--       With no result, ARGV 5, 6 may be its message, for the hooks of an ending that comes late.
-- Reply: verdict ("done", "lost", "missing", or "occupied" if that key may hold a success
--        already, which the backend must judge), and the row.
local row, ending = find(args.tag, args.send), args.ending
local holder, ended = args.holds and args.worker or nil, math.min(args.at or now, now)

if is_unheard_of(row, args.attempt) then return reply({verdict = 'missing'}) end
local result = args.result
local stored = result and call('GET', result.key)
if stored and stored ~= ARGV[5] and string.find(stored, 'SUCCESS', 1, true) then
  return reply({verdict = 'occupied'})
end
local is_outcome = ending.state ~= 'lost' and ending.state ~= 'queued'
if ending.state ~= 'lost' then revive(row, args.attempt, args.worker) end
local attempt = row.attempt or {}

if is_outcome and may_end_late(row, args.attempt) then
  attempt.dead, ending.replaces = nil, true
  if args.kept and not row.kept then keep_message(row) end
  ending.at, row.report = ended, args.report or row.report
  conclude(row, ending, holder)
  if holder then renew(holder) end  -- As in `revive`.
elseif attempt.id ~= args.attempt or attempt.dead or (row.outcome and row.outcome.source) then
  if not (row.outcome and row.outcome.source) then row.late = ending.late or ending.state end
  save(row)
  return reply({verdict = 'lost', ended = shown(row)})
elseif row.phase == 'running' then
  if ending.state == 'lost' then
    -- It stopped because it had lost its row, but a failover of Redis has restored the older one.
    local repeats = row.kept == 'whole' and (row.kind == 'resumable' or attempt.redelivers)
    ending = repeats and {state = 'queued', resend = true} or {state = 'unknown'}
  end
  if attempt.began then
    local disproves = attempt.probe and ending.state == 'completed' and now <= deadline_of(row)
    consult_history('learn', {name = row.name, state = ending.state, took = ended - attempt.began,
                              disproves = disproves})
  end
  row.report, row.attempt = args.report or row.report, {id = attempt.id}
  ending.at = math.max(ended, row.started)
  end_attempt(row, ending, holder)
else  -- This very call, repeated after a lost reply.
  if row.holder == args.worker and not holder then
    move(row, row.phase)
    save(row)
  end
  return reply({verdict = 'done', ended = shown(row)})
end

if result and not row.next then store_result(result) end
local may_have_a_fallback = ending.replaces and row.waited  -- Its caller must store over that first.
if args.settled and row.outcome == ending and not may_have_a_fallback and (args.knows or not row.next) then
  retire(row)
else
  save(row)
end
return reply({verdict = 'done', tells = asks,
              ended = (row.phase ~= 'done' or not args.unheard) and shown(row) or nil})
