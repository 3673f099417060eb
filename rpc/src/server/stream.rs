//! A handler's streams: the items that it takes, and those that it gives.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{self, Poll, ready};

use futures_core::Stream;
use futures_lite::future::yield_now;
use spinrpc_transport::engine::spares;

use super::stub::{cannot_decode, cannot_encode};
use crate::codec::{CodecError, Decode};
use crate::overload::Need;
use crate::runtime::MAX_SPARE_BYTES;
use crate::session::Streaming;
use crate::session::streams::{Pipe, Read};
use crate::wire::{HEADER_BYTES, Message};
use crate::{Context, Error, Result};

/// How many items one stream sends before the worker's other tasks have a turn.
const BURST: u32 = 64;

/// The items that a client sends, as a [`Stream`].
///
/// `None` is the client's clean end. An abort is one `Err`. Once it is dropped, further items are
/// thrown away.
pub struct Incoming<T>(pub(crate) Box<Source<T>>);

type Source<T> = dyn FnMut(&mut task::Context<'_>) -> Polled<T>;
type Polled<T> = Poll<Option<Result<T>>>;

/// `None` after the end or the error.
struct Reader(Option<Rc<Pipe>>);

fn streaming(cx: &Context) -> &Streaming {
    cx.streaming.as_ref().expect("only a stream's request reaches a stream's stub")
}

/// Makes the argument of a method that takes a stream.
pub fn incoming<T: 'static>(cx: &Context, decode: Decode<T>) -> Incoming<T> {
    let mut reader = Reader(Some(streaming(cx).pipe.clone()));
    Incoming(Box::new(move |task| reader.poll(task, decode)))
}

impl Reader {
    fn poll<T>(&mut self, task: &mut task::Context<'_>, decode: Decode<T>) -> Polled<T> {
        let Some(pipe) = &self.0 else { return Poll::Ready(None) };
        let item = match ready!(pipe.poll_read(task.waker())) {
            Ok(Read::Item(frame)) => {
                let item = Message::owned(&frame)
                    .share_during(|| pipe.decode_item(&frame, decode))
                    .and_then(|item| item.map_err(|error| cannot_decode("an item", error)));
                Some(item.inspect_err(|error| pipe.abort(error.clone())))
            }
            Ok(Read::End(_)) => None,
            Err(error) => Some(Err(error)),
        };
        self.0.take_if(|_| !matches!(item, Some(Ok(_))));
        Poll::Ready(item)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let Some(pipe) = &self.0 {
            pipe.discard();
        }
    }
}

impl<T> Incoming<T> {
    /// The next item, for those without a `StreamExt`.
    pub async fn recv(&mut self) -> Option<Result<T>> {
        poll_fn(&mut self.0).await
    }
}

impl<T> Stream for Incoming<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Polled<T> {
        (self.0)(task)
    }
}

impl<T> fmt::Debug for Incoming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").finish_non_exhaustive()
    }
}

/// Sends what a method's stream gives. An item is asked for only once there is room for it.
pub async fn send_all<S: Stream, T>(
    cx: &Context,
    frame: &mut Vec<u8>,
    items: S,
    check: impl Fn(S::Item) -> Result<T>,
    encode: impl Fn(&mut Vec<u8>, &T) -> Result<(), CodecError>,
) -> Result<()> {
    if cx.method().may_fail_to_open {
        cx.check_failure()?;
        cx.answer_opening(None);
    }
    let (mut items, mut burst) = (pin!(items), 0);
    loop {
        until_room(cx).await?;
        let Some(item) = poll_fn(|task| items.as_mut().poll_next(task)).await else {
            return Ok(());
        };
        let item = check(item)?;
        burst += 1;
        if write(cx, frame, |frame| encode(frame, &item))? || burst == BURST {
            drop(item);
            burst = 0;
            yield_now().await;
        }
    }
}

/// Sends the result of a method that takes a stream, as that stream's one item.
pub async fn send_one(
    cx: &Context,
    frame: &mut Vec<u8>,
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
) -> Result<()> {
    until_room(cx).await?;
    write(cx, frame, encode).map(drop)
}

async fn until_room(cx: &Context) -> Result<()> {
    let Streaming { pipe, session, .. } = streaming(cx);
    let ran = |error: Error| error.with_may_have_run(true);
    poll_fn(|task| pipe.poll_ready(task.waker())).await.map_err(ran)?;
    let Some(session) = session.upgrade() else { return Ok(()) };
    // This wait counts as idle too.
    let mut clear = pin!(session.until_relieved());
    poll_fn(|task| match clear.as_mut().poll(task) {
        Poll::Ready(()) => pipe.poll_ready(task.waker()).map_err(ran),
        Poll::Pending => pipe.poll_failure(task.waker()).map(ran).map(Err),
    })
    .await
}

/// Returns whether the connection is now congested.
fn write(
    cx: &Context,
    frame: &mut Vec<u8>,
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
) -> Result<bool> {
    let Streaming { pipe, session, .. } = streaming(cx);
    cx.check_failure()?;
    frame.resize(HEADER_BYTES, 0);
    let session = session.upgrade();
    let written = encode(frame).map_err(cannot_encode).and_then(|()| {
        session.as_ref().map_or(Ok(()), |session| session.check_room(Need::Keep(frame.len())))?;
        Ok((frame.len(), pipe.write(frame)?))
    });
    frame.clear();
    // A stream that waits keeps no large buffer, which nothing would count.
    if frame.capacity() > MAX_SPARE_BYTES {
        spares::give(std::mem::take(frame));
    }
    let (bytes, unsent) = written.map_err(|error| error.with_may_have_run(true))?;
    Ok(session.is_some_and(|session| session.note_frame(bytes, unsent)))
}
