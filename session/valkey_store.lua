-- The operations of the session store in Valkey. A run is one operation, and so atomic.
-- docs/operations.md describes the keys.
--
-- The answer is a word that says why it failed, the record that it opened, or the count of sessions
-- that it evicted. The build drops indentation and whole lines of comment.
local operation, tenant, id, life_ms = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])

-- About what a record takes beside its tokens, so that many small sessions count too.
local OVERHEAD_BYTES = 512

local function key(owner, name) return 'sheaf:{' .. owner .. '}:' .. name end
local record, index, usage = key(tenant, id), key(tenant, 'index'), 'sheaf:usage'

-- Valkey applies its memory limit to a script only until the script's first write. Neither of these
-- writes changes anything. The ZADD fails if the store is full, or is a replica. The ZREM is
-- allowed in a full store, and so lets all later writes through.
local probe = redis.pcall('ZADD', usage, 'XX', 'GT', '-inf', tenant)
local full = type(probe) == 'table'
if full and not probe.err:find('^OOM') then return probe end
redis.call('ZREM', index, '')

local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)

---- What each tenant holds

local function measure(name)
  return OVERHEAD_BYTES + redis.call('HSTRLEN', name, 'tokens') +
    redis.call('HSTRLEN', name, 'images')
end

local function counted(owner, name)
  return tonumber(redis.call('HGET', key(owner, 'sizes'), name)) or 0
end

-- Returns the growth.
local function count(owner, name, bytes)
  local sizes, growth = key(owner, 'sizes'), bytes - counted(owner, name)
  if growth == 0 then return 0 end
  redis.call('ZADD', usage, redis.call('HINCRBY', sizes, 'total', growth), owner)
  if bytes > 0 then redis.call('HSET', sizes, name, bytes) else redis.call('HDEL', sizes, name) end
  return growth
end

local function forget(owner, name)
  redis.call('ZREM', key(owner, 'index'), name)
  count(owner, name, 0)
end

-- Returns the bytes that it frees: none if the record has already expired.
local function drop(owner, name)
  forget(owner, name)
  local bytes = measure(key(owner, name))
  return bytes * redis.call('DEL', key(owner, name))
end

-- Renews the session, and returns its growth.
local function keep(span_ms)
  redis.call('PEXPIRE', record, span_ms)
  redis.call('ZADD', index, now_ms + span_ms, id)
  local growth = count(tenant, id, measure(record))
  for _, name in ipairs({index, key(tenant, 'sizes'), usage}) do
    if redis.call('PTTL', name) < span_ms then redis.call('PEXPIRE', name, span_ms) end
  end
  return growth
end

-- The tenant that holds the most, if that is more than this one does, and its longest idle session.
local function victim()
  local top = redis.call('ZRANGE', usage, 0, 0, 'REV', 'WITHSCORES')
  if not top[1] or tonumber(top[2]) <= counted(tenant, 'total') then return nil end
  local oldest = redis.call('ZRANGE', key(top[1], 'index'), 0, 0)[1]
  if oldest then return top[1], oldest end
  redis.call('ZREM', usage, top[1])
  redis.call('DEL', key(top[1], 'sizes'))
  return victim()
end

---- Operations

if operation == 'remove' then
  drop(tenant, id)
  return 0
end

local version, epoch, finished = unpack(redis.call('HMGET', record, 'version', 'epoch', 'finished'))
if version and version ~= '1' and version ~= '2' then return 'version' end

-- A call that is already running may finish in a full store. It evicts as much as it has added, for
-- as long as another tenant holds more.
if operation == 'write' then
  local own_epoch, basis, new_finished, worker, tokens, images = unpack(ARGV, 5)
  if not version then return 'released' end
  if tonumber(own_epoch) < tonumber(epoch) then return 'superseded' end
  if basis ~= finished then return 'outdated' end
  redis.call('HSET', record, 'epoch', own_epoch, 'finished', new_finished)
  if tokens then redis.call('HSET', record, 'worker', worker, 'tokens', tokens) end
  -- Only a record with images is of version 2, so a release that knows none can open the others.
  if images then
    redis.call('HSET', record, 'version', 2, 'images', images)
  elseif tokens and redis.call('HDEL', record, 'images') == 1 then
    redis.call('HSET', record, 'version', 1)
  end
  local owed, evicted = keep(life_ms), 0
  if owed > 0 and finished == '0' then owed = owed + OVERHEAD_BYTES end
  while full and owed > 0 do
    local owner, oldest = victim()
    if not owner then break end
    local freed = drop(owner, oldest)
    if freed > 0 then owed, evicted = owed - freed, evicted + 1 end
  end
  return evicted
end

if operation == 'open' and not version then return 'unknown' end
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', index, '-inf', now_ms - 1)) do
  forget(tenant, expired)
end
if full and not victim() then return probe end

if operation == 'create' then
  if redis.call('ZCARD', index) >= tonumber(ARGV[5]) then return 'full' end
  redis.call('HSET', record, 'version', 1, 'drawn', 0, 'epoch', 0, 'finished', 0, 'worker', 0,
    'tokens', '')
end
redis.call('HINCRBY', record, 'drawn', 1)
keep(math.max(life_ms, redis.call('PTTL', record)))
return redis.call('HMGET', record, 'drawn', 'finished', 'worker', 'tokens', 'images')
