-- A plain task has been sent. It is never settled by us and may be lost unseen, so let the step
-- after it answer for the rest of the workflow.
-- args: tag (that step's). ARGV 6, 7: the rest of the workflow, as that step's message.
local rec = load(args.tag)
if rec and rec.unsent and rec.state == 'queued' and not rec.exposed then
  rec.exposed, rec.eta = true, nil
  keep_message(rec)
  local ending = refusal(rec)
  if ending then decide(rec, ending) end
  save(rec)
end
return reply({})
