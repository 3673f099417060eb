//! Sets `cfg(rdma)` if either feature gives the verbs fabric, and `cfg(rc)` if any device needs the
//! data path of a queue pair.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(rdma, rc)");
    if cfg!(any(feature = "verbs", feature = "verbs-dlopen")) {
        println!("cargo::rustc-cfg=rdma");
    }
    if cfg!(any(
        feature = "verbs",
        feature = "verbs-dlopen",
        feature = "sim",
        feature = "null-device"
    )) {
        println!("cargo::rustc-cfg=rc");
    }
}
