//! Writes the client.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;

use super::{decoder, descriptor, encode_arguments, encoder, local};
use crate::model::{Method, Output, Service};
use crate::types;

pub fn client(service: &Service) -> TokenStream {
    let (vis, name) = (&service.item.vis, &service.item.ident);
    let client = format_ident!("{name}Client");
    let doc = format!("Calls a [`{}`] service.", name.unraw());
    let methods = service.methods.iter().map(|method| client_method(service, method));
    quote! {
        #[doc = #doc]
        #[derive(::core::clone::Clone, ::core::fmt::Debug)]
        #[allow(dead_code)]
        #vis struct #client<C = ::spinrpc::Connection>(C);

        #[allow(dead_code)]
        impl #client {
            /// Connects with the default settings. The calling thread owns the connection.
            #vis fn connect(address: impl ::core::convert::AsRef<str>) -> ::spinrpc::Result<Self> {
                ::spinrpc::Connection::connect(address).map(Self)
            }
        }

        #[allow(dead_code, clippy::too_many_arguments, clippy::type_complexity)]
        impl<__C: ::spinrpc::Caller> #client<__C> {
            /// Calls over `connection`, which other clients may share.
            #vis fn new(connection: __C) -> Self {
                Self(connection)
            }

            #(#methods)*
        }

        impl<C> ::core::convert::AsRef<C> for #client<C> {
            fn as_ref(&self) -> &C {
                &self.0
            }
        }
    }
}

fn client_method(service: &Service, method: &Method) -> TokenStream {
    let Method { name, conditions, notes, generics, .. } = method;
    let (vis, descriptor, where_clause) =
        (&service.item.vis, descriptor(service, method), &generics.where_clause);
    let (names, tys): (Vec<_>, Vec<_>) =
        method.arguments().map(|argument| (&argument.name, &argument.ty)).unzip();
    let request = local("request");
    let encode = encode_arguments(method, &request, &names);
    let (call, start, finish) = outcome(method);
    let may_lend = (!method.is_stream()).then(|| {
        let may_lend = !tys.iter().all(|ty| types::is_byte_slice(ty) || types::is_byte_vec(ty));
        quote!(#may_lend,)
    });
    quote! {
        #(#conditions)*
        #(#notes)*
        #[inline(always)]
        #vis fn #name #generics(&self, #(#names: #tys),*) -> #call #where_clause {
            ::spinrpc::__private::#start(&self.0, #descriptor, #may_lend #[inline(always)] |#request| #encode, #finish)
        }
    }
}

/// What a method returns, the function that makes that, and the closure that gives its outcome.
fn outcome(method: &Method) -> (TokenStream, TokenStream, TokenStream) {
    let (output, ends) = (types::owned(method.output.ty()), local("ends"));
    // A one-way message has no reply to decode.
    let decoder = if method.is_one_way {
        quote!(|_| ::core::result::Result::Ok(()))
    } else {
        decoder(method.codec, &output)
    };
    if !method.is_stream() {
        return (quote!(::spinrpc::Call<#output, __C>), quote!(call), decoder);
    }
    let (mut ty, mut value) = match method.output {
        Output::Stream(_) => {
            (quote!(::spinrpc::Receiver<#output, __C>), quote!(#ends.receiver(#decoder)))
        }
        _ => (quote!(::spinrpc::Response<#output, __C>), quote!(#ends.response(#decoder))),
    };
    if let Some(item) = method.incoming() {
        let encoder = encoder(method.codec, item);
        (ty, value) = (
            quote!((::spinrpc::Sender<#item, __C>, #ty)),
            quote!((#ends.sender::<#item>(#encoder), #value)),
        );
    }
    (quote!(::spinrpc::StreamCall<#ty, __C>), quote!(open), quote!(|#ends| #value))
}
