//! Keeps a wake-up of one of the controller's loops from polling all the others.

use std::future::poll_fn;
use std::task::Poll;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

/// Moves `future` to the heap, and polls it only at first and after it has been woken.
///
/// All reconcilers run in one task, so that losing the Lease stops them all at once. `join!` and `select!` poll every
/// branch whenever that task wakes, which would cost more than the work itself.
pub fn when_woken<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let mut only = FuturesUnordered::from_iter([future]);
    poll_fn(move |context| match only.poll_next_unpin(context) {
        Poll::Ready(Some(output)) => Poll::Ready(output),
        Poll::Ready(None) | Poll::Pending => Poll::Pending,
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_idle_future_is_not_polled_when_its_neighbour_wakes() {
        let polls = Cell::new(0);
        let idle = poll_fn(|_| {
            polls.set(polls.get() + 1);
            Poll::<()>::Pending
        });
        let busy = async {
            for _ in 0..10 {
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            () = when_woken(idle) => {}
            () = when_woken(busy) => {}
        }
        assert_eq!(polls.get(), 1);
    }
}
