//! Puts fragmented messages together again.

use super::packet::{Fragment, TRACKS};
use crate::memory::copy::append;
use crate::memory::spares;
use crate::{Error, ErrorKind, Result};

/// A claimed length is believed only once this much of the message has come.
const PROOF_BYTES: usize = 256 << 10;

/// How much is kept of a message that is not wanted: enough for any header.
const START_BYTES: usize = 64;

pub(crate) struct Reassembly {
    tracks: [Option<Partial>; TRACKS],
    max_message_bytes: usize,
    /// The whole length of the messages that are being kept.
    bytes: usize,
}

struct Partial {
    message: Assembled,
    received: usize,
    total: usize,
}

/// A long message whose last fragment has come.
pub struct Assembled {
    /// The message, or only its start if it is not wanted.
    pub bytes: Vec<u8>,
    /// Whether the receiver wanted the message, as it said at the first fragment.
    pub is_wanted: bool,
}

impl Reassembly {
    pub fn new(max_message_bytes: usize) -> Self {
        Self { tracks: Default::default(), max_message_bytes, bytes: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.tracks.iter().all(Option::is_none)
    }

    /// The whole length of the messages that are being kept.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the message if this fragment completes it. `is_wanted` counts only for a first
    /// fragment.
    pub fn add(&mut self, fragment: Fragment<'_>, is_wanted: bool) -> Result<Option<Assembled>> {
        let Some(track) = self.tracks.get_mut(usize::from(fragment.track)) else {
            return Err(Error::protocol("a fragment on a track that does not exist"));
        };
        let partial = match (&mut *track, fragment.total) {
            (Some(partial), None) => partial,
            (None, Some(total)) if total as usize <= self.max_message_bytes => {
                self.bytes += if is_wanted { total as usize } else { 0 };
                track.insert(Partial {
                    message: Assembled { bytes: Vec::new(), is_wanted },
                    received: 0,
                    total: total as usize,
                })
            }
            (None, Some(_)) => return Err(Error::protocol("a message over the agreed size")),
            _ => return Err(Error::protocol("a fragment out of order")),
        };
        partial.append(fragment.bytes)?;
        let Some(done) = track.take_if(|partial| partial.received == partial.total) else {
            return Ok(None);
        };
        self.bytes -= if done.message.is_wanted { done.total } else { 0 };
        let wanted = self.tracks.iter().flatten().filter(|partial| partial.message.is_wanted);
        debug_assert_eq!(self.bytes, wanted.map(|partial| partial.total).sum());
        Ok(Some(done.message))
    }
}

impl Partial {
    fn append(&mut self, more: &[u8]) -> Result<()> {
        self.received += more.len();
        if self.received > self.total {
            return Err(Error::protocol("fragments longer than their message"));
        }
        let Assembled { bytes, is_wanted } = &mut self.message;
        if !*is_wanted {
            bytes.extend(more.iter().take(START_BYTES - bytes.len()));
            return Ok(());
        }
        if bytes.capacity() == 0 {
            // The receiver may keep the buffer, so a far larger one will not do.
            *bytes = spares::take(self.total, ..=2 * self.total).unwrap_or_default();
        }
        let is_believed = self.received > PROOF_BYTES;
        let capacity = if is_believed { self.total } else { self.total.min(PROOF_BYTES) };
        bytes.try_reserve_exact(capacity - bytes.len()).map_err(|_| {
            let message = format!("no memory for a message of {} bytes", self.total);
            Error::new(ErrorKind::ResourceLimit, message)
        })?;
        append(bytes, more);
        Ok(())
    }
}
