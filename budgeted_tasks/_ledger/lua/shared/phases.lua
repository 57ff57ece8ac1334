-- The phases of a send, and the only moves between them. docs/architecture.md draws them.
local MOVES = {
  -- A step that its workflow has yet to send, a send that has yet to get its id, or a task that a
  -- resume has yet to send.
  waiting = 'ready settling',
  -- The broker has its message.
  ready = 'waiting running orphaned resending settling',
  -- A worker holds it, and an attempt is under way.
  running = 'waiting ready orphaned settling',
  -- The attempt's process is gone. A reaper asks the result backend how it ended.
  orphaned = 'running ready settling',
  -- No message is on its way, so a worker must send the one that was kept.
  resending = 'waiting ready running settling',
  -- It has its outcome. Its callers, the steps after it and its hooks are yet to be told.
  settling = 'done',
  -- Only a resume, or an attempt that was taken for dead, can change its outcome.
  done = 'waiting settling',
}

-- Moves a row. In a phase that leaves work to do, `holder` is the worker that will do it; with
-- none, it is due for the first reaper that asks.
local function move(row, phase, holder)
  if phase ~= row.phase and not string.find(MOVES[row.phase], phase, 1, true) then
    error('A send cannot go from ' .. row.phase .. ' to ' .. phase)
  end
  local has_work = phase ~= 'waiting' and phase ~= 'ready' and phase ~= 'done'
  row.phase, row.holder, row.due = phase, has_work and holder or nil, nil
  if has_work and not holder then row.due = now end
  if phase ~= 'waiting' then row.held = nil end
end

local function is_under_way(row)
  return row.phase == 'running' or row.phase == 'orphaned'
end

local function displaced(row)
  return {state = 'cancelled', cause = 'displaced', reason = 'another send took the id ' .. row.id}
end

-- The one way to an outcome.
local function conclude(row, outcome, holder)
  if row.cut and outcome.state == 'completed' then
    outcome = {state = 'completed', cause = 'cut', at = outcome.at}
  end
  local goes_on = outcome.state == 'completed' and outcome.cause ~= 'cut'
  if row.next and not goes_on then
    local traced = outcome.traced
    outcome = displaced(row)
    outcome.traced = traced
  end
  local cancel = (outcome.state == 'cancelled' or outcome.state == 'completed')
    and outcome.cause ~= 'displaced' and cancel_of(row)
  if cancel then
    outcome.asked, outcome.signal = cancel.at, is_under_way(row) and cancel.signal or nil
    if outcome.state == 'completed' then outcome.reason, outcome.by = cancel.reason, cancel.by end
  end
  outcome.at = outcome.at or now
  row.undelivered = row.phase == 'ready' or nil
  row.outcome, row.copy, row.deaths = outcome, nil, nil
  move(row, 'settling', holder)
end

-- A message for the row is on its way, or will be once a worker has sent the kept `copy`.
local function queue(row, holder)
  local refused = row.kind ~= 'plain' and refusal(row)
  move(row, 'ready')
  if refused then
    conclude(row, refused, holder)
  elseif row.copy == row.try then
    move(row, 'resending', holder)
  end
end

-- An attempt is over. `ending` is an outcome, or has the state "queued" for another attempt.
local function end_attempt(row, ending, holder)
  -- It has sent a retry or a replacement, which only a stop or a death undoes.
  local handed_on = row.try ~= row.ran
  if handed_on and row.phase == 'orphaned' and row.copy ~= row.try then
    row.try, handed_on = row.ran, false  -- That message may never have reached the broker.
  end
  local returned = row.phase == 'running' and (ending.state == 'completed' or ending.state == 'failed')
  if ending.state ~= 'queued' and not (handed_on and returned) then
    if row.kind == 'plain' then row.kind = nil end
    conclude(row, ending, holder)
  elseif row.next and not row.waited then
    conclude(row, displaced(row), holder)
  elseif row.try == 0 then  -- A workflow has replaced it, and that one's last step has its id.
    discard_message(row)
    move(row, 'waiting')
  else
    if ending.resend and not handed_on then row.copy = row.try end
    queue(row, holder)
  end
end

-- The worker that held a row, or the pool process that was at it, is gone.
local function abandon(row)
  if row.phase == 'running' then
    row.attempt.dead = true
  elseif row.phase ~= 'orphaned' then
    row.deaths = (row.deaths or 0) + 1
  end
  move(row, row.phase == 'running' and 'orphaned' or row.phase)
end

-- An attempt that was taken for dead has turned up. It goes on if nothing has taken its place.
local function revive(row, attempt, worker)
  local its = row.attempt
  if its and its.id == attempt and its.dead and not its.death and not row.outcome
      and (row.phase == 'orphaned' or row.try == row.ran) then
    if row.phase ~= 'orphaned' then row.deaths = (row.deaths or 0) > 1 and row.deaths - 1 or nil end
    its.dead = nil
    move(row, 'running', worker)
    renew(worker)  -- Its worker may have died since it called, and only a lease would show that.
  end
end

-- Whether an attempt's ending may still replace the `unknown` that was given in its absence.
local function may_end_late(row, attempt)
  return row.outcome and row.outcome.state == 'unknown' and not row.outcome.source
    and row.attempt and row.attempt.id == attempt and row.attempt.dead and not row.aside
end

-- Whether Redis has lost the attempt's start, in a restart or a failover.
local function is_unheard_of(row, attempt)
  return not row or (row.phase == 'ready' and not (row.attempt and row.attempt.id == attempt))
end
