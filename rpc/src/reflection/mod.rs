//! A service that describes a server to the `spinrpc` command.
//!
//! Only the server has a method's types, so it turns JSON into a request, and a reply into JSON. The call
//! between those two is an ordinary one, which interceptors see under its own name.

mod call;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::codec::json::{self, MAX_JSON_BYTES};
use crate::method::{Reflected, Shape};
use crate::session::Router;
use crate::stats::WorkerMeters;
use crate::{Bytes, DeviceStats, Result, Service, WorkerStats};

/// It is self-describing, so that its messages can gain fields.
#[crate::service]
#[wire(name = "spinrpc.Reflection", codec = "msgpack")]
pub trait Reflection {
    /// Every method but these, in the order of their declaration.
    fn methods(&self) -> Vec<MethodInfo>;
    /// Makes the bytes of a request from the JSON of its arguments.
    fn encode(&self, method: &str, arguments: &str) -> Result<Bytes, String>;
    /// Makes JSON from the bytes of a result.
    fn decode(&self, method: &str, result: &[u8]) -> Result<String, String>;
    /// Those of every worker.
    fn stats(&self) -> Vec<WorkerStats>;
    /// Those of the process's bulk transfers.
    fn devices(&self) -> Vec<DeviceStats>;
}

/// A method, as its server describes it. None of the text is safe for a terminal.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MethodInfo {
    /// Its service's name on the wire.
    pub service: String,
    /// Its own.
    pub name: String,
    /// `unary`, `one-way` or `stream`.
    pub shape: String,
    /// What follows the name in Rust, without the parameters that a client does not pass.
    pub signature: String,
    /// Its doc comment.
    pub docs: String,
    /// That of its service.
    pub service_docs: String,
    id: u64,
    codec: u8,
}

impl Router {
    /// Keeps what is known of a method, in case the server offers reflection.
    pub fn reflect(&mut self, reflected: Reflected) {
        self.reflected.push(reflected);
    }
}

/// Adds the service after all others, if the server offers it and so has given its `meters`.
pub(crate) fn serve(router: &mut Router, meters: Option<&Vec<Arc<WorkerMeters>>>) {
    if let Some(meters) = meters.cloned() {
        ReflectionServer::new(Mirror { methods: std::mem::take(&mut router.reflected), meters })
            .register(router);
    }
}

struct Mirror {
    methods: Vec<Reflected>,
    meters: Vec<Arc<WorkerMeters>>,
}

impl Mirror {
    fn find(&self, name: &str) -> Result<&Reflected, String> {
        match self.methods.iter().find(|known| known.method.to_string() == name) {
            Some(found) if found.method.shape == Shape::Stream => {
                Err("it has a stream, which JSON cannot carry".into())
            }
            found => found.ok_or_else(|| "the server has no such method".into()),
        }
    }
}

/// Takes off the space that follows each `///`.
fn unindent(docs: &str) -> String {
    docs.lines().map(|line| line.strip_prefix(' ').unwrap_or(line)).collect::<Vec<_>>().join("\n")
}

impl Reflection for Mirror {
    fn methods(&self) -> Vec<MethodInfo> {
        let describe = |&Reflected { method, signature, docs, .. }: &Reflected| {
            let [service_docs, docs] = docs.map(unindent);
            MethodInfo {
                service: method.service.into(),
                name: method.name.into(),
                shape: method.shape.name().into(),
                signature: signature.into(),
                docs,
                service_docs,
                id: method.id().0,
                codec: method.codec as u8,
            }
        };
        self.methods.iter().map(describe).collect()
    }

    fn encode(&self, method: &str, arguments: &str) -> Result<Bytes, String> {
        let (method, mut request) = (self.find(method)?, Vec::new());
        if arguments.len() > MAX_JSON_BYTES {
            return Err(format!("the JSON is over the limit of {MAX_JSON_BYTES} bytes"));
        }
        let value: Value =
            serde_json::from_str(arguments).map_err(|error| format!("it is not JSON: {error}"))?;
        (method.encode)(&json::arrange(&value, method.arguments)?, &mut request)
            .map_err(|error| error.to_string())?;
        Ok(request.into())
    }

    fn decode(&self, method: &str, result: &[u8]) -> Result<String, String> {
        if result.len() > MAX_JSON_BYTES {
            return Err(format!(
                "the result has {} bytes, where the limit for JSON is {MAX_JSON_BYTES}",
                result.len()
            ));
        }
        (self.find(method)?.decode)(result).map_err(|error| error.to_string())
    }

    fn devices(&self) -> Vec<DeviceStats> {
        crate::device_stats()
    }

    fn stats(&self) -> Vec<WorkerStats> {
        WorkerMeters::read_all(&self.meters)
    }
}
