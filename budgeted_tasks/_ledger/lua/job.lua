-- Record a job, renew the lease of its open block, or close that block.
-- args: job (the record's fields), open.
-- Reply, once it has been extended: deadline, and the `total` of its own extensions.
local job = get(PREFIX .. 'o:' .. args.job.tag) or args.job
job.created, job.order = job.created or now, job.order or string.format('%.0f%03d', now, time[2] % 1000)
if not job.closed then
  job.lease, job.closed = args.open and now + 2 * LEASE or nil, not args.open and now or nil
end
save_job(job, now + RETENTION)
note_leftover(job.tag)
if not args.open then notify(job.tag) end
local deadline = moved_deadline(job)
return reply({deadline = deadline, total = deadline and (extensions[job.tag] or {}).total})
