//! The client's side: a call to a method whose types only its server has.

use super::{MethodInfo, ReflectionClient};
use crate::codec::Codec;
use crate::method::{MethodId, Shape};
use crate::{Connection, Error, ErrorKind, Method, Result};

impl MethodInfo {
    /// Calls it with JSON, and returns its result as JSON. Each use leaks a few bytes.
    pub fn call(&self, connection: &Connection, arguments: &str) -> Result<String> {
        let printable = |text: &str| spinrpc_transport::engine::printable(text.as_bytes());
        let (reflection, name) =
            (ReflectionClient::new(connection.clone()), format!("{}.{}", self.service, self.name));
        let failed = |kind, why: &str| Error::new(kind, printable(&format!("{name}: {why}")));

        let request = reflection
            .encode(&name, arguments)
            .wait()?
            .map_err(|why| failed(ErrorKind::BadArguments, &why))?;
        let shape = if self.shape == Shape::OneWay.name() { Shape::OneWay } else { Shape::Unary };
        let codec =
            [Codec::Bincode, Codec::Msgpack].into_iter().find(|codec| *codec as u8 == self.codec);
        let codec = codec.ok_or_else(|| {
            failed(ErrorKind::SchemaMismatch, "its codec is unknown here; upgrade this program")
        })?;
        let [service, own_name] = [&self.service, &self.name].map(|text| &*printable(text).leak());
        let method = Method::new(service, own_name, shape, codec, |_| {});
        let method = Box::leak(Box::new(method.with_id(MethodId(self.id))));

        let encode = |buffer: &mut Vec<u8>| {
            buffer.extend_from_slice(&request);
            Ok(())
        };
        let result =
            crate::client::call(connection, method, true, encode, |bytes| Ok(bytes.to_vec()))
                .wait()?;
        if shape == Shape::OneWay {
            return connection.flush().wait().map(|()| "null".into());
        }
        let json = reflection.decode(&name, &result).wait();
        json.unwrap_or_else(|error| Err(error.to_string())).map_err(|why| {
            let why = format!("it has run, but its result cannot be shown: {why}");
            failed(ErrorKind::BadReply, &why).with_may_have_run(true)
        })
    }
}
