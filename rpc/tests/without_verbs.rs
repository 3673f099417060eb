//! What a build without verbs says to `rdma://`. It is apart from the suite, which is then built only once.
#![cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]

use spinrpc::{Connection, ErrorKind, Server};

#[spinrpc::service]
trait Idle {
    fn rest(&self);
}

impl Idle for () {
    fn rest(&self) {}
}

#[test]
fn rdma_in_a_build_without_verbs_names_the_feature() {
    let server = Server::builder().service(|_| IdleServer::new(())).listen("rdma://0.0.0.0:7471");
    for error in
        [Connection::connect("rdma://192.0.2.1:7471").unwrap_err(), server.start().unwrap_err()]
    {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("--features verbs"), "{error}");
    }
}
