-- The calls of backend.py, as one script for a Redis or Valkey server. Beneath the prefix:
--   response:ID  a hash of the sections, and of expires, owner, cancelled and log_length
--   log:ID       the log
--   open, ended, expiry  the ids, sorted by the lease's end, the last use and the expiry
--   sizes        each id's size, and the totals "all" and "open"
-- The server may evict any one key, so each is checked against the others.
local prefix, call, batch = KEYS[1], ARGV[1], cmsgpack.unpack(ARGV[2])
local most_bytes, kept, lease, outlives, entry_bytes, expired_a_call = unpack(cmsgpack.unpack(ARGV[3]))
local open, ended, expiry, sizes = prefix .. "open", prefix .. "ended", prefix .. "expiry", prefix .. "sizes"
local time = redis.call("TIME")
local now = time[1] * 1000 + time[2] / 1000

local function record(id) return prefix .. "response:" .. id end
local function log(id) return prefix .. "log:" .. id end
local function size_of(field) return tonumber(redis.call("HGET", sizes, field)) or 0 end

local function count(id, bytes)
    if bytes == 0 then return end
    redis.call("HINCRBY", sizes, id, bytes)
    redis.call("HINCRBY", sizes, "all", bytes)
    if redis.call("ZSCORE", open, id) then redis.call("HINCRBY", sizes, "open", bytes) end
end

local function remove(id)
    redis.call("UNLINK", record(id), log(id)) -- first, since a full server lets a script go on once it has deleted
    count(id, -size_of(id))
    redis.call("HDEL", sizes, id)
    for _, index in ipairs({open, ended, expiry}) do redis.call("ZREM", index, id) end
end

local function keep(id)
    redis.call("HSET", record(id), "expires", now + kept)
    redis.call("ZADD", expiry, now + kept, id)
    redis.call("PEXPIRE", record(id), outlives)
    redis.call("PEXPIRE", log(id), outlives)
end

local function take(id, owner)
    redis.call("HSET", record(id), "owner", owner)
    redis.call("ZADD", open, now + lease, id)
end

local function find(id)
    local fields = redis.call("HMGET", record(id), "expires", "owner", "cancelled", "log_length")
    if not fields[1] then return nil end
    local length = tonumber(fields[4])
    if tonumber(fields[1]) <= now or redis.call("STRLEN", log(id)) ~= length then
        remove(id)
        return nil
    end
    return {owner = fields[2], cancelled = fields[3], log_length = length}
end

local function make_room(spared)
    while size_of("all") > most_bytes do
        local oldest = redis.call("ZRANGE", ended, 0, 1)
        local id = oldest[1] == spared and oldest[2] or oldest[1]
        if not id or id == spared then return end
        remove(id)
    end
end

local function finish(id, response, output)
    local before = redis.call("HSTRLEN", record(id), "response") + redis.call("HSTRLEN", record(id), "output")
    redis.call("HSET", record(id), "response", response, "output", output)
    redis.call("HDEL", record(id), "owner")
    count(id, #response + #output - before)
    redis.call("HINCRBY", sizes, "open", 0 - size_of(id))
    redis.call("ZREM", open, id)
    redis.call("ZADD", ended, now, id)
    make_room(id)
end

local calls = {}

function calls.put()
    local id, owner, response, input, output, plan = batch[1], batch[2], ARGV[4], ARGV[5], ARGV[6], ARGV[7]
    local size = entry_bytes + #response + #input + #output + #plan
    redis.call("HINCRBY", sizes, "all", 0) -- a full server refuses only a script's first write
    remove(id)
    if size_of("open") + size > most_bytes then return 0 end
    redis.call("HSET", record(id), "response", response, "input", input, "output", output, "plan", plan, "log_length", 0)
    if owner then
        take(id, owner)
    else
        redis.call("ZADD", ended, now, id)
    end
    count(id, size)
    keep(id)
    make_room(id)
    for _, index in ipairs({open, ended, expiry, sizes}) do redis.call("PEXPIRE", index, outlives) end
    return 1
end

function calls.get()
    local room, results = batch[1], {}
    for _, wanted in ipairs(batch[2]) do
        local id = wanted[1]
        local found = find(id)
        if found then
            local sections = #wanted[2] > 0 and redis.call("HMGET", record(id), unpack(wanted[2])) or {}
            local plan_length = redis.call("HSTRLEN", record(id), "plan")
            results[#results + 1] = {id, found.owner and 1 or 0, plan_length, found.log_length, sections}
            if not found.owner then redis.call("ZADD", ended, now, id) end
            for _, section in ipairs(sections) do room = room - #section end
            if room < 0 then break end
        end
    end
    return results
end

function calls.delete()
    if not find(batch) then return 0 end
    remove(batch)
    return 1
end

function calls.cancel()
    local id, owner = batch[1], batch[2]
    local found = find(id)
    if not (found and found.owner) then return 0 end
    redis.call("HSET", record(id), "cancelled", 1)
    if (tonumber(redis.call("ZSCORE", open, id)) or 0) > now then return 0 end
    take(id, owner)
    return 1
end

function calls.write()
    local verdicts = {}
    for index, each in ipairs(batch) do
        local id, owner, offset, data, ending, release = unpack(each, 1, 6)
        local found = find(id)
        if found and found.owner == owner and found.log_length >= offset then
            verdicts[index] = found.cancelled and "cancelled" or "held"
            redis.call("ZADD", open, release and 0 or now + lease, id)
            local new = string.sub(data, found.log_length - offset + 1)
            if #new > 0 then
                redis.call("HSET", record(id), "log_length", redis.call("APPEND", log(id), new))
                count(id, #new)
            end
            keep(id)
            if ending then finish(id, ending[1], ending[2]) end
        else
            verdicts[index] = "lost"
        end
    end
    for _, index in ipairs({open, ended, expiry, sizes}) do redis.call("PEXPIRE", index, outlives) end
    return verdicts
end

function calls.read()
    local results = {}
    for id, offset in pairs(batch) do
        local found = find(id)
        if found then
            local response = found.owner and {} or {redis.call("HGET", record(id), "response")}
            results[#results + 1] = {id, redis.call("GETRANGE", log(id), offset, -1), response}
        end
    end
    return results
end

function calls.claim()
    local owner, most, claimed = batch[1], batch[2], {}
    for _, id in ipairs(redis.call("ZRANGEBYSCORE", expiry, "-inf", now, "LIMIT", 0, expired_a_call)) do remove(id) end
    for _, id in ipairs(most > 0 and redis.call("ZRANGEBYSCORE", open, "-inf", now) or {}) do
        local found = find(id)
        local kind = found and string.match(found.owner or "", "^[^:]*:")
        if not found then
            remove(id)
        elseif not kind or kind == string.sub(owner, 1, #kind) then
            take(id, owner)
            claimed[#claimed + 1] = id
            if #claimed == most then break end
        end
    end
    return claimed
end

return calls[call]()
