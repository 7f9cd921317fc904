//! Admission control: a pure function that decides from the pool's load whether to accept a turn.

use std::collections::BTreeSet;

const MAX_TURNS_PER_SESSION: usize = 5;
const MAX_TURNS_PER_ROOM: usize = 50;
const MAX_WAITING_BYTES: usize = 256 << 20;
// The static refusal messages repeat these values.
const _: () = assert!(
    MAX_TURNS_PER_SESSION == 5 && MAX_TURNS_PER_ROOM == 50 && MAX_WAITING_BYTES == 256 << 20
);

/// The load of one scope of `room`.
#[derive(Clone, Copy, Debug)]
pub struct RoomQueueLoad<Room> {
    pub room: Room,
    pub unfinished_count: usize,
    /// The number of unfinished turns that have the arriving turn's session key.
    pub session_turn_count: usize,
    pub waiting_bytes: usize,
}

/// Returns the number of unfinished turns of the same session, or the reason for refusing the turn.
/// A room and all threads of that room count as one room.
pub fn decide_turn_admission<Room: Copy + Ord>(
    pool: &[RoomQueueLoad<Room>],
    max_rooms: usize,
    room: Room,
    turn_bytes: usize,
) -> Result<usize, &'static str> {
    let queued_count = pool.iter().map(|load| load.session_turn_count).sum();
    let room_loads = pool.iter().filter(|load| load.room == room);
    if queued_count >= MAX_TURNS_PER_SESSION {
        return Err("the conversation is at the limit of 5 unfinished turns");
    }
    if room_loads.map(|load| load.unfinished_count).sum::<usize>() >= MAX_TURNS_PER_ROOM {
        return Err("the room is at the limit of 50 unfinished turns");
    }
    if pool.iter().map(|load| load.waiting_bytes).sum::<usize>() + turn_bytes > MAX_WAITING_BYTES {
        return Err("the waiting turns would exceed the limit of 256 MiB");
    }
    let busy_loads = pool.iter().filter(|load| load.unfinished_count > 0);
    let busy_rooms: BTreeSet<_> = busy_loads.map(|load| load.room).collect();
    if busy_rooms.len() >= max_rooms && !busy_rooms.contains(&room) {
        return Err("all room slots have unfinished turns (`--max-rooms`)");
    }
    Ok(queued_count)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// By room and session, the sizes of the unfinished turns. Each session is a scope.
    type SimulatedRoomPool = std::collections::BTreeMap<(u8, u8), Vec<usize>>;

    fn build_room_queue_loads(pool: &SimulatedRoomPool, scope: (u8, u8)) -> Vec<RoomQueueLoad<u8>> {
        let build_load = |(&id, turns): (&(u8, u8), &Vec<usize>)| RoomQueueLoad {
            room: id.0,
            unfinished_count: turns.len(),
            session_turn_count: if id == scope { turns.len() } else { 0 },
            waiting_bytes: turns.iter().sum(),
        };
        pool.iter().map(build_load).collect()
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn admission_enforces_limits_and_refuses_only_under_load(
            max_rooms in 1_usize..4,
            steps in prop::collection::vec(
                (
                    0_u8..4,
                    0_u8..12,
                    prop_oneof![9 => Just(10_usize), 1 => Just(90 << 20)],
                    0_u8..10,
                ),
                0..400,
            ),
            finish_threshold in 0_u8..7,
        ) {
            let mut pool = SimulatedRoomPool::new();
            for (room, session, turn_bytes, chance) in steps {
                let scope = (room, session);
                if chance < finish_threshold {
                    pool.entry(scope).and_modify(|turns| _ = turns.pop());
                    continue;
                }
                let before = build_room_queue_loads(&pool, scope);
                match decide_turn_admission(&before, max_rooms, room, turn_bytes) {
                    Ok(_) => pool.entry(scope).or_default().push(turn_bytes),
                    Err(_) => prop_assert!(before.iter().any(|load| load.unfinished_count > 0)),
                }
                let after = build_room_queue_loads(&pool, scope);
                let turn_counts = [0, 1, 2, 3].map(|room| {
                    let loads = after.iter().filter(|load| load.room == room);
                    loads.map(|load| load.unfinished_count).sum::<usize>()
                });
                prop_assert!(turn_counts.iter().filter(|&&count| count > 0).count() <= max_rooms);
                prop_assert!(turn_counts.iter().all(|&count| count <= MAX_TURNS_PER_ROOM));
                prop_assert!(pool.values().all(|turns| turns.len() <= MAX_TURNS_PER_SESSION));
                let queue_bytes: usize = after.iter().map(|load| load.waiting_bytes).sum();
                prop_assert!(queue_bytes <= MAX_WAITING_BYTES);
            }
        }
    }
}
