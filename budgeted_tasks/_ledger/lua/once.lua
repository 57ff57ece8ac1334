-- Let only one sender do each part of sending a chord. If it dies at a part, its turn lapses.
-- args: tag (the chord's), chain (that of the step before it), part (none: all of them), sender, done.
-- Reply: turn: "mine", "taken" (another sender is at it) or "done".
local key = PREFIX .. 'd:' .. args.tag
local all, turn = unpack(call('HMGET', key, '', args.part or ''))
if all or turn == 'done' then return reply({turn = 'done'}) end
local lapses, sender = string.match(turn or '', '^(%d+) (.+)')
if not args.done and lapses and tonumber(lapses) > now and sender ~= args.sender then
  return reply({turn = 'taken'})
end
if not args.part then call('DEL', key) end
call('HSET', key, args.part or '', args.done and 'done' or string.format('%d %s', now + LEASE, args.sender))
call('PEXPIRE', key, FLAG_RETENTION)
note_leftover(args.tag, args.chain, 12)  -- A dead worker's copy of the step may come for so long.
return reply({turn = args.done and 'done' or 'mine'})
