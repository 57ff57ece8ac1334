-- Let go of records that the caller has settled or sent again, or must hand back.
-- args: owner, records: {tag, state (what the result backend proved instead), retry (a delay)}.
for _, item in ipairs(args.records) do
  local rec = load(item.tag)
  if rec and rec.owner == args.owner and item.retry then
    if rec.state == 'running' then rec.renewed = 0 else hold(rec) end
    rec.lease = now + item.retry
    save(rec)
  elseif rec and rec.owner == args.owner and rec.state ~= 'running' then
    if item.state then decide(rec, {state = item.state}) end
    release(rec)
    if rec.displaced then remove(rec) else save(rec) end
  end
end
return reply({})
