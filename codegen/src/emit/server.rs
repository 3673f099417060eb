//! Writes the server stub.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;

use super::reflection::reflect;
use super::{decoder, descriptor, encode, encoder, local};
use crate::model::{Codec, Method, Output, Parameter, Service};
use crate::types::{self, at};

pub fn server(service: &Service) -> TokenStream {
    let (vis, name) = (&service.item.vis, &service.item.ident);
    let server = format_ident!("{name}Server");
    let doc = format!("Serves an implementation of [`{}`].", name.unraw());
    let (router, state) = (local("router"), local("state"));
    let routes = service.methods.iter().map(|method| route(service, method));
    quote! {
        #[doc = #doc]
        #[derive(::core::fmt::Debug)]
        #[allow(dead_code)]
        #vis struct #server<S>(S);

        #[allow(dead_code)]
        impl<__S: #name + 'static> #server<__S> {
            /// Wraps `service` for a server's builder.
            #vis fn new(service: __S) -> Self {
                Self(service)
            }

            /// Serves state that is shared with other workers, or with the rest of the program.
            #vis fn shared(service: ::std::sync::Arc<__S>) -> impl ::spinrpc::Service {
                ::spinrpc::__private::Registration(move |#router: &mut ::spinrpc::__private::Router| {
                    Self::__register(service, #router)
                })
            }

            #[allow(deprecated, unused_variables)]
            fn __register<__H: ::core::borrow::Borrow<__S> + 'static>(#state: __H, #router: &mut ::spinrpc::__private::Router) {
                let #state = ::std::rc::Rc::new(#state);
                #(#routes)*
            }
        }

        impl<__S: #name + 'static> ::spinrpc::Service for #server<__S> {
            fn register(self, #router: &mut ::spinrpc::__private::Router) {
                Self::__register(self.0, #router)
            }
        }
    }
}

fn route(service: &Service, method: &Method) -> TokenStream {
    let Method { conditions, runs_to_completion, .. } = method;
    let [router, state, this, cx, request, reply] =
        ["router", "state", "this", "cx", "request", "reply"].map(local);
    let (descriptor, value, body) =
        (local("method"), descriptor(service, method), body(service, method));
    let (this, context) = (quote!(#this: &__H), quote!(&::spinrpc::Context));
    let buffers = quote!(#request: &[u8], #reply: &mut ::std::vec::Vec<u8>);
    let add = if method.is_async
        || method.is_stream()
        || matches!(method.output, Output::Deferred(_))
    {
        quote!(add_async(#descriptor, &#state, #runs_to_completion, async |#this, #cx: #context, #buffers| { #body }))
    } else {
        let uses_context =
            method.parameters.iter().any(|parameter| matches!(parameter, Parameter::Context));
        let unwrap =
            uses_context.then(|| quote!(let #cx = #cx.expect("the stub has asked for it");));
        let cx = quote!(#cx: ::core::option::Option<#context>);
        quote!(add_plain(#descriptor, &#state, #uses_context, |#this, #cx, #buffers| { #unwrap #body }))
    };
    let reflect = reflect(service, method);
    quote!(#(#conditions)* {
        let #descriptor = #value;
        #router.#add;
        #reflect
    })
}

/// Decodes the request, calls the method, and encodes or sends what it gives.
fn body(service: &Service, method: &Method) -> TokenStream {
    let (service, name, output) = (&service.item.ident, &method.name, method.output.ty());
    let [this, cx, request, reply, result, later] =
        ["this", "cx", "request", "reply", "result", "later"].map(local);
    let (mut names, mut tys) = (Vec::new(), Vec::new());
    let value = |parameter: &Parameter| match parameter {
        Parameter::Argument(argument) => {
            let name = local(&format!("argument_{}", names.len()));
            let (ty, value) =
                if method.codec == Codec::Bincode && types::is_byte_slice(&argument.ty) {
                    (quote!(::spinrpc::__private::BorrowedBytes<'_>), quote!(#name.0))
                } else {
                    types::decoded(&name, &argument.ty)
                };
            names.push(name);
            tys.push(ty);
            value
        }
        Parameter::Context => quote!(#cx),
        Parameter::Incoming(item) => {
            let decoder = decoder(method.codec, item);
            quote!(::spinrpc::__private::incoming(#cx, #decoder))
        }
        Parameter::Reply => quote!(#later),
    };
    let values: Vec<_> = method.parameters.iter().map(value).collect();
    let decode = match method.codec {
        Codec::Bincode if tys.len() == 1 => {
            quote_spanned!(at(name)=> ::spinrpc::__private::decode_one::<#(#tys)*>(#request))
        }
        Codec::Bincode => {
            quote_spanned!(at(name)=> ::spinrpc::__private::decode::<(#(#tys,)*)>(#request))
        }
        Codec::Msgpack => {
            let (keys, reader) =
                (method.arguments().map(|argument| &argument.wire_name), local("reader"));
            quote_spanned!(at(name)=> ::spinrpc::__private::msgpack::Reader::with(#request, |#reader| {
                ::core::result::Result::Ok((#(#reader.argument::<#tys>(#keys)?,)*))
            }))
        }
    };
    let wait = method.is_async.then(|| quote!(.await));
    let this = quote!(::core::borrow::Borrow::<__S>::borrow(#this));
    let mut call = quote!(<__S as #service>::#name(#this, #(#values),*) #wait);
    if method.fallibility.result {
        let checked = to_failure(method, &call);
        call = quote!(#checked?);
    }

    let (encode, encoder) =
        (encode(method.codec, &reply, "result", output), encoder(method.codec, output));
    let rest = match method.output {
        Output::Stream(_) => {
            let check = if method.fallibility.items {
                to_failure(method, &quote!(#result))
            } else {
                quote!(::core::result::Result::Ok(#result))
            };
            quote! {
                let #result = #call;
                ::spinrpc::__private::send_all(#cx, #reply, #result, |#result| #check, #encoder).await
            }
        }
        Output::Deferred(_) => quote! {
            let (#later, #result) = ::spinrpc::__private::deferred::<#output>(#cx, #encoder);
            #call;
            #reply.append(&mut #result.await?);
            ::core::result::Result::Ok(())
        },
        Output::Returned(_) if method.is_stream() => quote! {
            let #result = #call;
            ::spinrpc::__private::send_one(#cx, #reply, |#reply| #encode).await
        },
        Output::Returned(_) => quote! {
            let #result = #call;
            ::spinrpc::__private::result(#encode)
        },
    };
    quote!(let (#(#names,)*) = ::spinrpc::__private::arguments(#decode)?; #rest)
}

/// An expression that turns the `Err` of `result` into its call's failure.
fn to_failure(method: &Method, result: &TokenStream) -> TokenStream {
    let error = local("error");
    // It is a method call so that `anyhow::Error` and `String` are dereferenced to what has the trait.
    let failure = quote_spanned!(at(&method.name)=> #error.to_failure_of_call());
    quote!(::core::result::Result::map_err(#result, |#error| {
        use ::spinrpc::__private::ToFailure as _;
        #failure
    }))
}
