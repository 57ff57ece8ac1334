-- Renew a process's leases, store its attempts' reports, and tell it what it has missed.
-- args: owner, holds: {tag, attempt (none for an ending being settled), report, watch, drain}.
-- A worker's main process watches its children's attempts without renewing them.
-- Reply: news, one for each hold; heard (whether the process's channel has its subscriber).
calm()
local news = {}
for i, held in ipairs(args.holds or {}) do
  local rec, item = load(held.tag), {}
  news[i] = item
  if not held.attempt then
    if rec and rec.owner == args.owner and rec.state ~= 'running' then
      hold(rec, args.owner)
      save(rec)
    end
  elseif rec and rec.state == 'running' and rec.attempt == held.attempt then
    item.flag, item.own, item.drain = flag_of(rec), rec.own, rec.drain
    if not held.watch then
      if not rec.doom then hold(rec, args.owner) end
      rec.report = held.report or rec.report
      save(rec)
      -- A long attempt keeps alive what leads a cancel to it.
      for _, tag in frames(rec.scopes) do outlast(PREFIX .. 'm:' .. tag, DAY) end
    elseif held.drain and not rec.drain then
      rec.drain = true
      save(rec)
      call('PUBLISH', CHANNEL .. rec.owner, '{}')
    end
  elseif not rec or unheard_of(rec, held.attempt) then
    item.missing = true  -- Redis lost the start, in a restart or a failover.
  else
    item.lost = true
  end
end
return reply({news = news[1] and news or nil, heard = connected(args.owner)})
