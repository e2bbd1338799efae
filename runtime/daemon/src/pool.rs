//! Where parsing, tokenising and encoding run. Work never waits behind work that is far larger.

use std::sync::LazyLock;

use batchd_core::platform;
use tokio::sync::Semaphore;

/// About a millisecond of tokenising.
pub const INLINE_BYTES: usize = 24 << 10;
pub const MEDIUM_BYTES: usize = 1 << 20;

/// Medium work, large work and images each run on as many threads as there are cores. Waiting here, and not in tokio's
/// own queue, also means that a caller who leaves takes the work along.
static LANES: LazyLock<[Semaphore; 3]> = LazyLock::new(|| [(); 3].map(|()| Semaphore::new(platform::usable_cores())));

/// The blocking threads that the runtime must allow: the lanes', one for starting and stopping, and one for a reload.
pub fn threads() -> usize {
    LANES.len() * platform::usable_cores() + 2
}

/// Runs `work`, which handles about `bytes`: here if they are few, and otherwise where it holds up no connection.
pub async fn by_size<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= INLINE_BYTES {
        return work();
    }
    in_lane(usize::from(bytes > MEDIUM_BYTES), work).await
}

/// A file's size does not tell how long its image takes to decode.
pub async fn for_image<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    in_lane(2, work).await
}

async fn in_lane<T: Send + 'static>(lane: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    let turn = LANES[lane].acquire().await;
    let task = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
