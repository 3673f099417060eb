//! What a simulation's history says of a call. Bytes stand there as their length and a hash, so two runs
//! that send different values have different histories.

use spinrpc_transport::engine::Unfinished;
use xxhash_rust::xxh3::xxh3_64;

use super::transport::CallTransport;
use crate::runtime::Buffer;
use crate::{Method, Result, wire};

pub(super) fn describe(bytes: &[u8]) -> String {
    format!("{} B, {:06x}", bytes.len(), xxh3_64(bytes) >> 40)
}

#[inline]
pub(super) fn begin(
    transport: &impl CallTransport,
    method: &Method,
    request: &Result<Buffer>,
) -> Unfinished {
    Unfinished::shown(|| {
        let arguments =
            request.as_ref().map_or(&[][..], |request| &request[wire::REQUEST_HEADER_BYTES..]);
        format!("calls {method} at {} ({})", transport.target(), describe(arguments))
    })
}

#[inline]
pub(super) fn end_with_result(call: &mut Unfinished, result: &[u8]) {
    call.end(|| format!("returns ({})", describe(result)));
}

#[inline]
pub(super) fn end_if_failed<T>(call: &mut Unfinished, outcome: Result<T>) -> Result<T> {
    if let Err(error) = &outcome {
        call.end(|| format!("fails with {:?}: {error}", error.kind()));
    }
    outcome
}
